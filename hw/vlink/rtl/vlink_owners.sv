// The link and the endpoint that each slot of a buffer belongs to, in registers so that all can be searched at once.
module vlink_owners #(
    parameter int Bits = 1
) (
    input  logic                 clk_i,
    input  logic                 write_i,
    input  logic [Bits-1:0]      write_slot_i,
    input  vlink_pkg::link_t     link_i,          // These two are written or searched for.
    input  vlink_pkg::endpoint_t endpoint_i,
    input  logic                 any_endpoint_i,
    output logic [2**Bits-1:0]   found_o,

    input  vlink_pkg::link_t     other_link_i,    // A second search, by link alone.
    output logic [2**Bits-1:0]   other_found_o,

    input  logic [Bits-1:0]      link_slot_i,
    output vlink_pkg::link_t     link_o,
    input  logic [Bits-1:0]      endpoint_slot_i,
    output vlink_pkg::endpoint_t endpoint_o
);
  (* mem2reg *) logic [vlink_pkg::LinkBits-1:0] links_q[2**Bits];
  (* mem2reg *) logic [vlink_pkg::EndpointBits-1:0] endpoints_q[2**Bits];

  assign link_o = links_q[link_slot_i];
  assign endpoint_o = endpoints_q[endpoint_slot_i];

  always_comb begin
    for (int slot = 0; slot < 2 ** Bits; slot++) begin
      found_o[slot] = links_q[slot] == link_i && (any_endpoint_i || endpoints_q[slot] == endpoint_i);
    end
  end

  always_comb for (int slot = 0; slot < 2 ** Bits; slot++) other_found_o[slot] = links_q[slot] == other_link_i;

  always_ff @(posedge clk_i) begin
    if (write_i) begin
      links_q[write_slot_i] <= link_i;
      endpoints_q[write_slot_i] <= endpoint_i;
    end
  end
endmodule
