// A queue for a sender that cannot wait, such as a bus's responses, and so has made sure of room beforehand.
module reserved_fifo #(
    parameter int Width = 1,
    parameter int Depth = 2
) (
    input  logic                   clk_i,
    input  logic                   rst_ni,
    input  logic                   valid_i,
    input  logic [      Width-1:0] data_i,
    output logic                   valid_o,
    input  logic                   ready_i,
    output logic [      Width-1:0] data_o,
    output logic [$clog2(Depth):0] count_o
);
  logic room;

  fifo #(.Width(Width), .Depth(Depth)) items (
      .clk_i, .rst_ni, .valid_i, .ready_o(room), .data_i, .valid_o, .ready_i, .data_o, .count_o
  );

  always_ff @(posedge clk_i) if (rst_ni && valid_i) assert (room);
endmodule
