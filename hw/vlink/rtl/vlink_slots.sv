// Hands out a buffer's slots. An open link claims one even while it holds none, so no other can starve it. It gets
// a further one while it holds no more than are unclaimed, which stops a stalled link at about half.
module vlink_slots #(
    parameter int Bits = 1
) (
    input  logic             clk_i,
    input  logic             rst_ni,
    input  logic [Bits:0]    entries_i,    // How many slots may be in use.

    input  vlink_pkg::link_t link_i,
    output logic             admits_o,
    output logic             drained_o,
    output logic             has_spare_o,
    input  logic             open_i,
    input  logic             close_i,
    input  logic             take_i,
    output logic [Bits-1:0]  slot_o,

    input  logic             free_i,
    input  logic [Bits-1:0]  free_slot_i,
    input  vlink_pkg::link_t free_link_i,
    input  logic             free_link_open_i
);
  // A link holds the difference of two counts, so that each table needs only one port for writing.
  logic [Bits:0] taken, freed, freer_taken, freer_freed, held, claimed_q;
  logic [2**Bits-1:0] used_q;
  logic [Bits-1:0] last_q;
  logic keeps_some, claims, cedes, returns;

  assign held = taken - freed;
  assign admits_o = held <= entries_i - claimed_q;
  assign drained_o = held == '0;
  assign has_spare_o = claimed_q != entries_i;

  assign keeps_some = held != (Bits + 1)'(free_i && free_link_i == link_i);
  assign claims = open_i || (take_i && keeps_some);
  assign cedes = close_i && !keeps_some;
  assign returns = free_i && (!free_link_open_i || freer_taken - freer_freed != (Bits + 1)'(1));

  vlink_table #(.Width(Bits + 1), .Bits(vlink_pkg::LinkBits), .Reads(2), .Cleared(1)) takes (
      .clk_i, .rst_ni,
      .write_i(take_i), .write_address_i(link_i), .write_data_i(taken + 1'b1),
      .read_address_i({link_i, free_link_i}), .read_data_o({taken, freer_taken})
  );

  vlink_table #(.Width(Bits + 1), .Bits(vlink_pkg::LinkBits), .Reads(2), .Cleared(1)) frees (
      .clk_i, .rst_ni,
      .write_i(free_i), .write_address_i(free_link_i), .write_data_i(freer_freed + 1'b1),
      .read_address_i({link_i, free_link_i}), .read_data_o({freed, freer_freed})
  );

  flags #(.Bits(Bits)) used (
      .clk_i, .rst_ni,
      .set_i(take_i), .set_id_i(slot_o), .clear_i(free_i), .clear_id_i(free_slot_i), .flags_o(used_q)
  );

  vlink_next #(.Bits(Bits)) free_slot (.set_i(~used_q), .after_i(last_q), .next_o(slot_o));

  always_ff @(posedge clk_i) begin
    if (!rst_ni) begin
      claimed_q <= '0;
      last_q <= '0;
    end else begin
      claimed_q <= claimed_q + (Bits + 1)'(claims) - (Bits + 1)'(cedes) - (Bits + 1)'(returns);
      if (take_i) last_q <= slot_o;
      assert (claimed_q <= entries_i);
      if (take_i) assert (!used_q[slot_o]);
      if (free_i) assert (used_q[free_slot_i]);
    end
  end
endmodule
