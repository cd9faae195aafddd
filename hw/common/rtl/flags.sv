// A bit for each of many contexts, clear after reset. Setting one wins over clearing it.
module flags #(
    parameter int Bits = 1
) (
    input  logic               clk_i,
    input  logic               rst_ni,
    input  logic               set_i,
    input  logic [   Bits-1:0] set_id_i,
    input  logic               clear_i,
    input  logic [   Bits-1:0] clear_id_i,
    output logic [2**Bits-1:0] flags_o
);
  always_ff @(posedge clk_i) begin
    if (!rst_ni) begin
      flags_o <= '0;
    end else if (set_i || clear_i) begin
      flags_o <= flags_o & ~((2 ** Bits)'(clear_i) << clear_id_i) | (2 ** Bits)'(set_i) << set_id_i;
    end
  end
endmodule
