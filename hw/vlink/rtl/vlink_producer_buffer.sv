// The thesis's prodBuf. A line stays in one slot from its push to its acceptance, while the slot passes through
// the input list here, its link's list in the mapper, and the output list here.
module vlink_producer_buffer (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic                  push_i,
    input  vlink_pkg::line_slot_t push_slot_i,
    input  vlink_pkg::link_t      push_link_i,
    input  logic [511:0]          push_line_i,

    output logic                  new_valid_o,
    input  logic                  new_ready_i,
    output vlink_pkg::line_slot_t new_slot_o,
    output vlink_pkg::link_t      new_link_o,

    input  vlink_pkg::decision_t decision_i,
    input  vlink_pkg::target_t   target_i,

    output logic               injection_valid_o,
    input  logic               injection_ready_i,
    output vlink_pkg::link_t   injection_link_o,
    output vlink_pkg::target_t injection_target_o,
    output logic               injection_speculative_o,
    output logic [511:0]       injection_line_o
);
  localparam int Bits = vlink_pkg::LineSlotBits;
  localparam int RouteBits = vlink_pkg::LinkBits + $bits(target_i) + 1;

  logic mapped, load, unused_decision;
  logic [Bits-1:0] mapped_slot;

  assign unused_decision = ^decision_i;
  assign load = mapped && (!injection_valid_o || injection_ready_i);

  ram #(.Width(512), .AddressBits(Bits)) lines (
      .clk_i,
      .write_i(push_i), .write_address_i(push_slot_i), .write_data_i(push_line_i),
      .read_i(load), .read_address_i(mapped_slot), .read_data_o(injection_line_o)
  );

  vlink_table #(.Width(vlink_pkg::LinkBits), .Bits(Bits)) links (
      .clk_i, .rst_ni,
      .write_i(push_i), .write_address_i(push_slot_i), .write_data_i(push_link_i),
      .read_address_i(new_slot_o), .read_data_o(new_link_o)
  );

  vlink_chain #(.Bits(Bits)) input_list (
      .clk_i, .rst_ni,
      .valid_i(push_i), .slot_i(push_slot_i), .valid_o(new_valid_o), .ready_i(new_ready_i), .slot_o(new_slot_o)
  );

  ram #(.Width(RouteBits), .AddressBits(Bits)) routes (
      .clk_i,
      .write_i(decision_i.injects), .write_address_i(decision_i.line),
      .write_data_i({decision_i.link, target_i, decision_i.speculative}),
      .read_i(load), .read_address_i(mapped_slot),
      .read_data_o({injection_link_o, injection_target_o, injection_speculative_o})
  );

  vlink_chain #(.Bits(Bits)) output_list (
      .clk_i, .rst_ni,
      .valid_i(decision_i.injects), .slot_i(decision_i.line), .valid_o(mapped), .ready_i(load), .slot_o(mapped_slot)
  );

  always_ff @(posedge clk_i) injection_valid_o <= rst_ni && (load || (injection_valid_o && !injection_ready_i));
endmodule
