// Takes turns among hundreds of contexts: those that were woken leave in that order, each queued at most once.
// Waking a context as it leaves does nothing, so whoever serves it must read its state in a later cycle.
module run_queue #(
    parameter int Bits = 1
) (
    input  logic            clk_i,
    input  logic            rst_ni,
    input  logic            wake_i,
    input  logic [Bits-1:0] wake_id_i,
    output logic            valid_o,
    input  logic            ready_i,
    output logic [Bits-1:0] id_o,
    output logic            empty_o
);
  logic [2**Bits-1:0] queued_q;
  logic [Bits:0] count;

  assign empty_o = count == '0;

  reserved_fifo #(.Width(Bits), .Depth(2 ** Bits)) order (
      .clk_i, .rst_ni,
      .valid_i(wake_i && !queued_q[wake_id_i]), .data_i(wake_id_i),
      .valid_o, .ready_i, .data_o(id_o), .count_o(count)
  );

  flags #(.Bits(Bits)) queued (
      .clk_i, .rst_ni,
      .set_i(wake_i && !queued_q[wake_id_i]), .set_id_i(wake_id_i),
      .clear_i(valid_o && ready_i), .clear_id_i(id_o),
      .flags_o(queued_q)
  );
endmodule
