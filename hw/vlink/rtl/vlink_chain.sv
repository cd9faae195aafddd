// A queue of a buffer's slots, as a linked list with a head and a tail register. A slot is in it at most once,
// so it is never full, and can leave in the cycle after it came.
module vlink_chain #(
    parameter int Bits = 1
) (
    input  logic            clk_i,
    input  logic            rst_ni,
    input  logic            valid_i,
    input  logic [Bits-1:0] slot_i,
    output logic            valid_o,
    input  logic            ready_i,
    output logic [Bits-1:0] slot_o
);
  logic [Bits-1:0] tail_q, second;
  logic drained;

  assign drained = !valid_o || (ready_i && slot_o == tail_q);

  vlink_table #(.Width(Bits), .Bits(Bits)) next (
      .clk_i, .rst_ni,
      .write_i(valid_i && valid_o), .write_address_i(tail_q), .write_data_i(slot_i),
      .read_address_i(slot_o), .read_data_o(second)
  );

  always_ff @(posedge clk_i) begin
    valid_o <= rst_ni && (valid_i || !drained);
    if (valid_i) tail_q <= slot_i;
    if (drained) slot_o <= slot_i;
    else if (ready_i) slot_o <= second;
  end
endmodule
