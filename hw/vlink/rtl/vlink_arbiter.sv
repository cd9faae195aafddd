// Chooses the token for stage 1. Requests, lines, outcomes and timers take turns, so that failing speculation
// cannot crowd out the rest. Before them go two kinds that soon end: a link that stage 3 wants to see again, and
// the sweep after a withdrawal.
module vlink_arbiter (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic             again_i,
    input  vlink_pkg::link_t again_link_i,
    input  logic             sweep_i,
    input  vlink_pkg::link_t sweep_link_i,
    output logic             sweeping_o,

    // By the kind of token. A source is ready only while it is valid.
    input  logic [                      3:0] valid_i,
    output logic [                      3:0] ready_o,
    input  logic [4*vlink_pkg::LinkBits-1:0] links_i,
    input  vlink_pkg::line_slot_t            line_i,
    input  vlink_pkg::request_slot_t         request_i,

    output vlink_pkg::token_t token_o
);
  logic urgent;
  logic [1:0] kind;
  logic [3:0] waiting;
  vlink_pkg::link_t link, sweep_link_q;

  assign urgent = again_i || sweeping_o;
  assign waiting = urgent ? '0 : valid_i;
  assign ready_o = waiting & 4'd1 << kind;
  assign link = again_i ? again_link_i :
      sweeping_o ? sweep_link_q : links_i[kind*vlink_pkg::LinkBits+:vlink_pkg::LinkBits];
  assign token_o = {urgent || valid_i != '0, urgent ? vlink_pkg::Look : kind, link, line_i, request_i};

  round_robin #(.Count(4)) turns (.clk_i, .rst_ni, .request_i(waiting), .keep_i(1'b0), .choice_o(kind));

  always_ff @(posedge clk_i) begin
    sweeping_o <= rst_ni && (sweep_i || (sweeping_o && again_i));
    if (sweep_i) sweep_link_q <= sweep_link_i;
  end
endmodule
