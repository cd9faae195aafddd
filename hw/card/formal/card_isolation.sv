// The registers and the MMU, with any traffic on the BARs and any requests, in their default sizes.
//
// Take any page of any space. A cycle after a request for it, the answer is what the physical function last
// wrote for that very page. So no other window, space or page has any effect on it.
module card_isolation (
    input logic        clk_i,
    input logic        rst_ni,
    input logic [20:0] bar_address_i,
    input logic        bar_read_i,
    input logic        bar_write_i,
    input logic [63:0] bar_writedata_i,
    input logic [ 7:0] bar_byteenable_i,
    input logic [ 1:0] valid_i,
    input logic [ 1:0] write_i,
    input logic [17:0] space_i,
    input logic [79:0] address_i
);
  (* anyconst *) logic [8:0] watched_space;
  (* anyconst *) logic [5:0] watched_page;

  logic set_entry, waitrequest, granted_q, known_q = 1'b0, started_q = 1'b0;
  logic [63:0] word, grant_q, entry_q;
  logic [card_pkg::MMU_FRAME_BITS-1:0] frame;

  // Two more ports ask for the page all the time. They show the entry to the induction.
  logic [3:0] valid, write, allowed;
  logic [35:0] space;
  logic [159:0] address;
  logic [151:0] physical;

  assign valid = {2'b11, valid_i};
  assign write = {2'b10, write_i};
  assign space = {{2{watched_space}}, space_i};
  assign address = {{2{watched_page, 34'b0}}, address_i};
  assign frame = entry_q[card_pkg::MMU_FRAME_LOW+:card_pkg::MMU_FRAME_BITS];

  card_registers registers (
      .clk_i, .rst_ni, .bar_address_i, .bar_read_i, .bar_write_i, .bar_writedata_i, .bar_byteenable_i,
      .bar_waitrequest_o(waitrequest), .set_entry_o(set_entry), .word_o(word)
  );

  card_mmu #(.Ports(4)) mmu (
      .clk_i, .set_i(set_entry), .set_word_i(word),
      .valid_i(valid), .write_i(write), .space_i(space), .address_i(address),
      .allowed_o(allowed), .address_o(physical)
  );

  always_ff @(posedge clk_i) begin
    started_q <= 1'b1;
    granted_q <= rst_ni && bar_write_i && !waitrequest && bar_byteenable_i == 8'hff &&
        bar_address_i == card_pkg::REG_MMU &&
        bar_writedata_i[card_pkg::MMU_SPACE_LOW+:card_pkg::MMU_SPACE_BITS] == watched_space &&
        bar_writedata_i[card_pkg::MMU_PAGE_LOW+:card_pkg::MMU_PAGE_BITS] == watched_page;
    grant_q <= bar_writedata_i;
    if (started_q && granted_q) begin
      known_q <= 1'b1;
      entry_q <= grant_q;
    end
  end

  for (genvar port = 0; port < 4; port++) begin : g_port
    logic watched_q = 1'b0, allowed_q;
    logic [37:0] physical_q;

    always_ff @(posedge clk_i) begin
      if (valid[port]) begin
        watched_q <= known_q && space[port*9+:9] == watched_space && address[port*40+34+:6] == watched_page;
        allowed_q <= frame < 16 && (write[port] ? entry_q[card_pkg::MMU_WRITE_LOW] : entry_q[card_pkg::MMU_READ_LOW]);
        physical_q <= {frame[3:0], address[port*40+:34]};
      end
    end

    always_comb begin
      if (watched_q) assert (allowed[port] == allowed_q && physical[port*38+:38] == (allowed_q ? physical_q : '0));
    end
  end
endmodule
