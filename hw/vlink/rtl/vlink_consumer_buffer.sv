// The thesis's consBuf. A withdrawn request is only marked: the mapper drops it once it heads its list.
module vlink_consumer_buffer (
    input  logic clk_i,
    input  logic rst_ni,

    input  vlink_pkg::link_t         link_i,
    input  vlink_pkg::target_t       target_i,
    input  logic                     fetch_i,
    input  vlink_pkg::request_slot_t fetch_slot_i,
    input  logic                     withdraw_i,
    input  logic                     close_i,

    output logic                     new_valid_o,
    input  logic                     new_ready_i,
    output vlink_pkg::request_slot_t new_slot_o,
    output vlink_pkg::link_t         new_link_o,

    input  vlink_pkg::request_slot_t slot_i,      // For stage 2.
    output vlink_pkg::target_t       target_o,
    output logic                     withdrawn_o
);
  localparam int Bits = vlink_pkg::RequestSlotBits;

  logic [2**Bits-1:0] withdrawn_q, found, unused_found;
  vlink_pkg::core_t core;
  vlink_pkg::endpoint_t endpoint;
  vlink_pkg::address_t address;

  assign target_o = {core, endpoint, address};
  assign withdrawn_o = withdrawn_q[slot_i];

  vlink_owners #(.Bits(Bits)) owners (
      .clk_i,
      .write_i(fetch_i), .write_slot_i(fetch_slot_i),
      .link_i, .endpoint_i(target_i.endpoint), .any_endpoint_i(close_i), .found_o(found),
      .other_link_i(link_i), .other_found_o(unused_found),
      .link_slot_i(new_slot_o), .link_o(new_link_o), .endpoint_slot_i(slot_i), .endpoint_o(endpoint)
  );

  vlink_table #(.Width(vlink_pkg::CoreBits + vlink_pkg::AddressBits), .Bits(Bits)) targets (
      .clk_i, .rst_ni,
      .write_i(fetch_i), .write_address_i(fetch_slot_i), .write_data_i({target_i.core, target_i.address}),
      .read_address_i(slot_i), .read_data_o({core, address})
  );

  vlink_chain #(.Bits(Bits)) input_list (
      .clk_i, .rst_ni,
      .valid_i(fetch_i), .slot_i(fetch_slot_i), .valid_o(new_valid_o), .ready_i(new_ready_i), .slot_o(new_slot_o)
  );

  always_ff @(posedge clk_i) begin
    if (withdraw_i) withdrawn_q <= withdrawn_q | found;
    else if (fetch_i) withdrawn_q <= withdrawn_q & ~((2 ** Bits)'(1) << fetch_slot_i);
  end
endmodule
