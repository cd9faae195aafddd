// A small memory that is read within the cycle. A write shows from the next. FPGA tools map it to LUT RAM.
module vlink_table #(
    parameter int Width = 1,
    parameter int Bits = 1,
    parameter int Reads = 1,
    parameter bit Cleared = 0  // Whether words are zero after reset.
) (
    input  logic                   clk_i,
    input  logic                   rst_ni,
    input  logic                   write_i,
    input  logic [       Bits-1:0] write_address_i,
    input  logic [      Width-1:0] write_data_i,
    input  logic [ Reads*Bits-1:0] read_address_i,
    output logic [Reads*Width-1:0] read_data_o
);
  logic [Width-1:0] words_q[2**Bits];
  logic [2**Bits-1:0] written_q;

  always_ff @(posedge clk_i) if (write_i) words_q[write_address_i] <= write_data_i;

  flags #(.Bits(Bits)) written (
      .clk_i, .rst_ni,
      .set_i(Cleared && write_i), .set_id_i(write_address_i), .clear_i(1'b0), .clear_id_i(Bits'(0)),
      .flags_o(written_q)
  );

  for (genvar port = 0; port < Reads; port++) begin : g_read
    logic [Bits-1:0] address;

    assign address = read_address_i[port*Bits+:Bits];
    assign read_data_o[port*Width+:Width] = !Cleared || written_q[address] ? words_q[address] : '0;
  end
endmodule
