// The routing device of Virtual-Link and SPAMeR. docs/vlink-hardware.md is its manual, and the ports have the
// meanings of ../twin/router.hpp.
module vlink (
    input logic clk_i,
    input logic rst_ni,

    // Settings, as in ../twin/settings.hpp. The three sizes may change only during reset.
    input logic [    vlink_pkg::LineSlotBits:0] producer_entries_i,
    input logic [ vlink_pkg::RequestSlotBits:0] consumer_entries_i,
    input logic [vlink_pkg::RegistrationBits:0] speculation_entries_i,
    input logic [1:0]                           predictor_i,
    input vlink_pkg::cycles_t                   max_delay_i,
    input vlink_pkg::cycles_t                   zeta_i,
    input vlink_pkg::cycles_t                   tau_i,
    input vlink_pkg::cycles_t                   delta_i,
    input logic [3:0]                           alpha_i,
    input logic [3:0]                           beta_i,
    input vlink_pkg::cycles_t                   retry_i,
    input vlink_pkg::cycles_t                   step_i,
    input logic [3:0]                           patience_i,
    input logic [3:0]                           haste_i,

    // A packet never waits: its answer comes in the same cycle.
    input  logic                 packet_valid_i,
    input  logic [2:0]           packet_op_i,
    input  vlink_pkg::link_t     packet_link_i,
    input  vlink_pkg::core_t     packet_core_i,
    input  vlink_pkg::endpoint_t packet_endpoint_i,
    input  vlink_pkg::address_t  packet_address_i,
    input  vlink_pkg::ring_t     packet_ring_lines_i,
    input  vlink_pkg::ring_t     packet_ring_first_i,
    input  logic [511:0]         packet_line_i,
    output logic [1:0]           answer_o,

    output logic                 injection_valid_o,
    input  logic                 injection_ready_i,
    output vlink_pkg::link_t     injection_link_o,
    output vlink_pkg::core_t     injection_core_o,
    output vlink_pkg::endpoint_t injection_endpoint_o,
    output vlink_pkg::address_t  injection_address_o,
    output logic                 injection_speculative_o,
    output logic [511:0]         injection_line_o,

    // One for each injection, in a later cycle.
    input logic             outcome_valid_i,
    input vlink_pkg::link_t outcome_link_i,
    input logic             outcome_accepted_i,

    output logic [9*32-1:0] counts_o  // Those of RouterCounters, with the first in the lowest bits.
);
  logic push, fetch, enrol, withdraw, open, close, sweeping, injects_to_sender;
  logic admits_line, admits_request, admits_registration, spare_line, spare_request, no_lines, no_requests;
  logic [2**vlink_pkg::LinkBits-1:0] open_links;
  vlink_pkg::target_t packet_target;
  vlink_pkg::line_slot_t push_slot;
  vlink_pkg::request_slot_t fetch_slot;

  // Stage 1.
  logic request_waits, line_waits, outcome_waits, wake_waits;
  logic [3:0] admitted;
  vlink_pkg::link_t request_link, line_link, landed_link, wake_link;
  vlink_pkg::line_slot_t new_line;
  vlink_pkg::request_slot_t new_request;
  vlink_pkg::token_t token;

  // Stage 2.
  logic flying, flown_accepted, land, start, request_withdrawn, consider, speculates, speculation_again;
  vlink_pkg::link_t link;
  vlink_pkg::line_slot_t flown_line, start_line;
  vlink_pkg::endpoint_t start_endpoint;
  vlink_pkg::request_slot_t request;
  vlink_pkg::target_t request_target, speculation_target;
  vlink_pkg::registration_t last_turn, turn;

  // Stage 3 and after.
  logic outcome_speculative;
  vlink_pkg::decision_t decision;
  vlink_pkg::target_t target;
  vlink_pkg::registration_t outcome_registration;

  assign packet_target = {packet_core_i, packet_endpoint_i, packet_address_i};

  vlink_port port (
      .clk_i, .rst_ni,
      .valid_i(packet_valid_i), .op_i(packet_op_i), .link_i(packet_link_i),
      .ring_lines_i(packet_ring_lines_i), .ring_first_i(packet_ring_first_i), .answer_o,
      .admits_line_i(admits_line), .admits_request_i(admits_request), .admits_registration_i(admits_registration),
      .has_spare_i(spare_line && spare_request), .drained_i(no_lines && no_requests),
      .sweeping_i(sweeping), .injects_to_sender_i(injects_to_sender),
      .push_o(push), .fetch_o(fetch), .enrol_o(enrol), .withdraw_o(withdraw), .open_o(open), .close_o(close),
      .open_links_o(open_links)
  );

  vlink_slots #(.Bits(vlink_pkg::LineSlotBits)) line_slots (
      .clk_i, .rst_ni, .entries_i(producer_entries_i),
      .link_i(packet_link_i), .admits_o(admits_line), .drained_o(no_lines), .has_spare_o(spare_line),
      .open_i(open), .close_i(close), .take_i(push), .slot_o(push_slot),
      .free_i(decision.frees_line), .free_slot_i(decision.freed_line),
      .free_link_i(decision.link), .free_link_open_i(open_links[decision.link])
  );

  vlink_slots #(.Bits(vlink_pkg::RequestSlotBits)) request_slots (
      .clk_i, .rst_ni, .entries_i(consumer_entries_i),
      .link_i(packet_link_i), .admits_o(admits_request), .drained_o(no_requests), .has_spare_o(spare_request),
      .open_i(open), .close_i(close), .take_i(fetch), .slot_o(fetch_slot),
      .free_i(decision.frees_request), .free_slot_i(decision.request),
      .free_link_i(decision.link), .free_link_open_i(open_links[decision.link])
  );

  vlink_producer_buffer producers (
      .clk_i, .rst_ni,
      .push_i(push), .push_slot_i(push_slot), .push_link_i(packet_link_i), .push_line_i(packet_line_i),
      .new_valid_o(line_waits), .new_ready_i(admitted[vlink_pkg::NewLine]),
      .new_slot_o(new_line), .new_link_o(line_link),
      .decision_i(decision), .target_i(target),
      .injection_valid_o, .injection_ready_i, .injection_link_o, .injection_speculative_o, .injection_line_o,
      .injection_target_o({injection_core_o, injection_endpoint_o, injection_address_o})
  );

  vlink_consumer_buffer consumers (
      .clk_i, .rst_ni,
      .link_i(packet_link_i), .target_i(packet_target),
      .fetch_i(fetch), .fetch_slot_i(fetch_slot), .withdraw_i(withdraw), .close_i(close),
      .new_valid_o(request_waits), .new_ready_i(admitted[vlink_pkg::NewRequest]),
      .new_slot_o(new_request), .new_link_o(request_link),
      .slot_i(request), .target_o(request_target), .withdrawn_o(request_withdrawn)
  );

  vlink_speculation_buffer speculation (
      .clk_i, .rst_ni, .entries_i(speculation_entries_i),
      .predictor_i({
        predictor_i, max_delay_i, zeta_i, tau_i, delta_i, alpha_i, beta_i, retry_i, step_i, patience_i, haste_i
      }),
      .link_i(packet_link_i), .target_i(packet_target),
      .ring_lines_i(packet_ring_lines_i), .ring_first_i(packet_ring_first_i),
      .admits_o(admits_registration), .enrol_i(enrol), .withdraw_i(withdraw), .close_i(close),
      .wake_valid_o(wake_waits), .wake_ready_i(admitted[vlink_pkg::Look]), .wake_link_o(wake_link),
      .consider_i(consider), .consider_link_i(link), .turn_i(last_turn), .turn_o(turn),
      .injects_o(speculates), .target_o(speculation_target), .again_o(speculation_again),
      .outcome_valid_i(outcome_valid_i && outcome_speculative), .outcome_registration_i(outcome_registration),
      .outcome_accepted_i
  );

  vlink_flights flights (
      .clk_i, .rst_ni,
      .link_i(link), .flying_o(flying), .accepted_o(flown_accepted), .line_o(flown_line), .land_i(land),
      .start_i(start), .line_i(start_line), .endpoint_i(start_endpoint),
      .speculative_i(speculates), .registration_i(turn),
      .outcome_valid_i, .outcome_link_i, .outcome_accepted_i,
      .outcome_speculative_o(outcome_speculative), .outcome_registration_o(outcome_registration),
      .new_valid_o(outcome_waits), .new_ready_i(admitted[vlink_pkg::NewOutcome]), .new_link_o(landed_link),
      .sender_link_i(packet_link_i), .sender_i(packet_endpoint_i), .injects_to_sender_o(injects_to_sender)
  );

  vlink_arbiter arbiter (
      .clk_i, .rst_ni,
      .again_i(decision.again), .again_link_i(decision.link),
      .sweep_i(withdraw), .sweep_link_i(packet_link_i), .sweeping_o(sweeping),
      .valid_i({wake_waits, outcome_waits, line_waits, request_waits}), .ready_o(admitted),
      .links_i({wake_link, landed_link, line_link, request_link}), .line_i(new_line), .request_i(new_request),
      .token_o(token)
  );

  vlink_mapper mapper (
      .clk_i, .rst_ni, .token_i(token), .open_links_i(open_links),
      .link_o(link), .flying_i(flying), .flown_accepted_i(flown_accepted), .flown_line_i(flown_line),
      .land_o(land), .start_o(start), .start_line_o(start_line), .start_endpoint_o(start_endpoint),
      .request_o(request), .request_target_i(request_target), .request_withdrawn_i(request_withdrawn),
      .consider_o(consider), .turn_o(last_turn), .turn_i(turn), .speculates_i(speculates),
      .speculation_target_i(speculation_target), .speculation_again_i(speculation_again),
      .decision_o(decision), .target_o(target)
  );

  vlink_counters #(.Events(9)) counters (
      .clk_i, .rst_ni, .counts_o,
      .events_i({
        decision.discards,
        outcome_valid_i && outcome_speculative && !outcome_accepted_i,
        outcome_valid_i && outcome_speculative && outcome_accepted_i,
        outcome_valid_i && !outcome_speculative && !outcome_accepted_i,
        outcome_valid_i && !outcome_speculative && outcome_accepted_i,
        packet_valid_i && packet_op_i == vlink_pkg::Fetch && !fetch,
        fetch,
        packet_valid_i && packet_op_i == vlink_pkg::Push && !push,
        push
      })
  );
endmodule
