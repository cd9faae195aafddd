// Counts events, modulo 2^32.
module vlink_counters #(
    parameter int Events = 1
) (
    input  logic                 clk_i,
    input  logic                 rst_ni,
    input  logic [   Events-1:0] events_i,
    output logic [32*Events-1:0] counts_o
);
  for (genvar i = 0; i < Events; i++) begin : g_counter
    logic [31:0] count_q;

    assign counts_o[32*i+:32] = count_q;
    always_ff @(posedge clk_i) count_q <= rst_ni ? count_q + 32'(events_i[i]) : '0;
  end
endmodule
