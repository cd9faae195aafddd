// Finds the first set bit after a position, going round.
module vlink_next #(
    parameter int Bits = 1
) (
    input  logic [2**Bits-1:0] set_i,
    input  logic [   Bits-1:0] after_i,
    output logic [   Bits-1:0] next_o    // Zero if none is set.
);
  logic [2**Bits-1:0] later, pool, lowest;

  assign later = set_i & ~(2 ** Bits)'(1) << after_i;
  assign pool = later != '0 ? later : set_i;
  assign lowest = pool & -pool;

  for (genvar b = 0; b < Bits; b++) begin : g_encode
    localparam logic [2**Bits-1:0] HasBit = {(2 ** (Bits - b - 1)){{(2 ** b){1'b1}}, {(2 ** b){1'b0}}}};

    assign next_o[b] = (lowest & HasBit) != '0;
  end
endmodule
