// Chooses among a few requesters, starting after the one that was served last.
module round_robin #(
    parameter int Count = 2
) (
    input  logic                     clk_i,
    input  logic                     rst_ni,
    input  logic [        Count-1:0] request_i,
    input  logic                     keep_i,     // The choice stands in the next cycle too.
    output logic [$clog2(Count)-1:0] choice_o
);
  localparam int Bits = $clog2(Count);

  logic [Bits-1:0] last_q;
  logic kept_q;

  always_comb begin
    choice_o = last_q;
    for (int i = Count - 1; i >= 0; i--) if (!kept_q && request_i[i]) choice_o = Bits'(i);
    for (int i = Count - 1; i > 0; i--) if (!kept_q && request_i[i] && Bits'(i) > last_q) choice_o = Bits'(i);
  end

  always_ff @(posedge clk_i) begin
    last_q <= rst_ni ? choice_o : '0;
    kept_q <= rst_ni && keep_i;
  end
endmodule
