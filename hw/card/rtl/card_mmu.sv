// Translates card addresses through one level of tables. Each port takes a request every cycle and answers in
// the next; the answer stays until its next request. Reset leaves the entries as they are.
module card_mmu #(
    parameter int PageBits = 34,
    parameter int VirtualBits = 40,
    parameter int PhysicalBits = 38,
    parameter int Ports = 2
) (
    input  logic                                 clk_i,
    input  logic                                 set_i,
    input  logic [                         63:0] set_word_i,  // As the MMU register has it.
    input  logic [                    Ports-1:0] valid_i,
    input  logic [                    Ports-1:0] write_i,
    input  logic [Ports*card_pkg::SpaceBits-1:0] space_i,
    input  logic [        Ports*VirtualBits-1:0] address_i,
    output logic [                    Ports-1:0] allowed_o,
    output logic [       Ports*PhysicalBits-1:0] address_o    // Zero unless allowed.
);
  localparam int SpaceBits = card_pkg::SpaceBits;
  localparam int IndexBits = VirtualBits - PageBits;
  localparam int FrameBits = PhysicalBits - PageBits;

  logic [FrameBits+1:0] entries_q[2**(SpaceBits+IndexBits)];
  logic [card_pkg::MMU_PAGE_BITS-1:0] page;
  logic [card_pkg::MMU_FRAME_BITS-1:0] frame;
  logic [1:0] rights;
  logic unused_word;

  assign page = set_word_i[card_pkg::MMU_PAGE_LOW+:card_pkg::MMU_PAGE_BITS];
  assign frame = set_word_i[card_pkg::MMU_FRAME_LOW+:card_pkg::MMU_FRAME_BITS];
  assign unused_word = ^set_word_i;
  // Cut to size, a page or a frame that does not exist would stand for another.
  assign rights = frame >> FrameBits == '0 ?
      {set_word_i[card_pkg::MMU_WRITE_LOW], set_word_i[card_pkg::MMU_READ_LOW]} : '0;

  always_ff @(posedge clk_i) begin
    if (set_i && page >> IndexBits == '0) begin
      entries_q[{set_word_i[card_pkg::MMU_SPACE_LOW+:SpaceBits], page[IndexBits-1:0]}] <=
          {frame[FrameBits-1:0], rights};
    end
  end

  for (genvar port = 0; port < Ports; port++) begin : g_port
    logic [VirtualBits-1:0] address;
    logic [SpaceBits-1:0] space;
    logic [FrameBits+1:0] entry_q;
    logic [PageBits-1:0] offset_q;
    logic write_q;

    assign address = address_i[port*VirtualBits+:VirtualBits];
    assign space = space_i[port*SpaceBits+:SpaceBits];

    always_ff @(posedge clk_i) begin
      if (valid_i[port]) begin
        entry_q  <= entries_q[{space, address[VirtualBits-1:PageBits]}];
        offset_q <= address[PageBits-1:0];
        write_q  <= write_i[port];
      end
    end

    assign allowed_o[port] = write_q ? entry_q[1] : entry_q[0];
    assign address_o[port*PhysicalBits+:PhysicalBits] = allowed_o[port] ? {entry_q[FrameBits+1:2], offset_q} : '0;
  end
endmodule
