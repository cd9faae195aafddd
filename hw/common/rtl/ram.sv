// A RAM with one port for writing and one for reading, which FPGA tools map to block memory.
// The word comes a cycle after `read_i` and stays until the next read. A write in that cycle is not seen.
module ram #(
    parameter int Width = 1,
    parameter int AddressBits = 1
) (
    input  logic                   clk_i,
    input  logic                   write_i,
    input  logic [AddressBits-1:0] write_address_i,
    input  logic [      Width-1:0] write_data_i,
    input  logic                   read_i,
    input  logic [AddressBits-1:0] read_address_i,
    output logic [      Width-1:0] read_data_o
);
  logic [Width-1:0] words_q[2**AddressBits];

  always_ff @(posedge clk_i) begin
    if (write_i) words_q[write_address_i] <= write_data_i;
    if (read_i) read_data_o <= words_q[read_address_i];
  end
endmodule
