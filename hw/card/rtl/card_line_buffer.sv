// Holds the lines read from one side. Responses cannot be held back, so a read goes out only once it has room.
module card_line_buffer (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic             read_valid_i,
    output logic             read_ready_o,
    input  card_pkg::burst_t read_lines_i,
    output logic             request_valid_o,
    input  logic             request_ready_i,
    input  logic             response_valid_i,
    input  logic             response_error_i,
    input  logic [511:0]     response_i,

    output card_pkg::level_t level_o,  // So many lines can be taken back to back.
    input  logic             take_i,
    output logic [511:0]     line_o,
    output logic             error_o
);
  localparam int LevelBits = $clog2(card_pkg::BufferLines) + 1;

  card_pkg::level_t free_q, count, asked;
  logic room, valid;

  assign asked = LevelBits'(read_lines_i);
  assign room = free_q >= asked;
  assign request_valid_o = read_valid_i && room;
  assign read_ready_o = request_ready_i && room;
  assign level_o = valid ? count : '0;

  always_ff @(posedge clk_i) begin
    if (!rst_ni) free_q <= LevelBits'(card_pkg::BufferLines);
    else free_q <= free_q + LevelBits'(take_i) - (read_valid_i && read_ready_o ? asked : '0);
  end

  reserved_fifo #(.Width(513), .Depth(card_pkg::BufferLines)) lines (
      .clk_i, .rst_ni,
      .valid_i(response_valid_i), .data_i({response_error_i, response_i}),
      .valid_o(valid), .ready_i(take_i), .data_o({error_o, line_o}), .count_o(count)
  );

  always_ff @(posedge clk_i) if (rst_ni && take_i) assert (valid);
endmodule
