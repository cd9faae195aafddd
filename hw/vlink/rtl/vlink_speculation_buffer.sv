// SPAMeR's specBuf. When a link has a line and no request, its registrations are considered in turn. One either
// takes the line now or starts its timer, and wakes the link when that ends. The line is not bound to it meanwhile,
// so a slow consumer holds up no other.
module vlink_speculation_buffer (
    input  logic                                 clk_i,
    input  logic                                 rst_ni,
    input  logic [vlink_pkg::RegistrationBits:0] entries_i,
    input  vlink_pkg::predictor_t                predictor_i,

    input  vlink_pkg::link_t   link_i,
    input  vlink_pkg::target_t target_i,
    input  vlink_pkg::ring_t   ring_lines_i,
    input  vlink_pkg::ring_t   ring_first_i,
    output logic               admits_o,
    input  logic               enrol_i,
    input  logic               withdraw_i,
    input  logic               close_i,

    output logic             wake_valid_o,
    input  logic             wake_ready_i,
    output vlink_pkg::link_t wake_link_o,

    // For stage 2.
    input  logic                     consider_i,
    input  vlink_pkg::link_t         consider_link_i,
    input  vlink_pkg::registration_t turn_i,
    output vlink_pkg::registration_t turn_o,
    output logic                     injects_o,        // To `target_o`, for registration `turn_o`.
    output vlink_pkg::target_t       target_o,
    output logic                     again_o,          // This one waits, but another might not.

    input  logic                     outcome_valid_i,
    input  vlink_pkg::registration_t outcome_registration_i,
    input  logic                     outcome_accepted_i
);
  localparam int Bits = vlink_pkg::RegistrationBits;
  localparam int Entries = 2 ** Bits;

  // `ripe_q`: it has waited as predicted. `fresh_q`: it has had no outcome, so its history is not yet written.
  logic [Entries-1:0] valid_q, injecting_q, timing_q, ripe_q, awake_q, fresh_q;
  logic [Entries-1:0] free, found, of_link, candidates, ringing, enrolled, withdrawn, chosen, woken, answered;
  (* mem2reg *) logic [15:0] due_q[Entries];
  logic considers, defers;
  vlink_pkg::time_t now_q;
  vlink_pkg::cycles_t cycles_to_wait;
  vlink_pkg::registration_t free_entry, choice, waker, last_waker_q;
  vlink_pkg::history_t stored, past, past_stored, history, learnt;
  vlink_pkg::ring_t first, offset, stored_offset, past_first, past_offset, past_stored_offset, lines, next_offset;
  vlink_pkg::core_t core;
  vlink_pkg::endpoint_t endpoint;
  vlink_pkg::address_t base;

  // A withdrawn entry stays taken until its last outcome has come.
  assign free = ~valid_q & ~injecting_q;
  assign admits_o = free != '0 && {1'b0, free_entry} < entries_i;
  assign enrolled = Entries'(enrol_i) << free_entry;
  assign withdrawn = withdraw_i ? found : '0;
  vlink_next #(.Bits(Bits)) lowest_free (.set_i(free), .after_i({Bits{1'b1}}), .next_o(free_entry));

  assign wake_valid_o = awake_q != '0;
  assign woken = Entries'(wake_ready_i) << waker;
  vlink_next #(.Bits(Bits)) next_awake (.set_i(awake_q), .after_i(last_waker_q), .next_o(waker));
  always_comb for (int i = 0; i < Entries; i++) ringing[i] = timing_q[i] && due_q[i] == now_q[15:0];

  assign candidates = of_link & valid_q & ~timing_q;
  assign considers = consider_i && candidates != '0;
  assign chosen = Entries'(1) << choice;
  assign history = fresh_q[choice] ? '0 : stored;
  assign offset = fresh_q[choice] ? first : stored_offset;
  assign injects_o = considers && (ripe_q[choice] || cycles_to_wait == '0);
  assign defers = considers && !injects_o;
  assign again_o = defers && candidates != chosen;
  assign turn_o = considers ? choice : turn_i;
  assign target_o = {core, endpoint, base + {{(vlink_pkg::AddressBits - 8){1'b0}}, offset}};
  vlink_next #(.Bits(Bits)) next_in_turn (.set_i(candidates), .after_i(turn_i), .next_o(choice));
  vlink_predict predict (.predictor_i, .now_i(now_q), .history_i(history), .wait_o(cycles_to_wait));

  assign answered = Entries'(outcome_valid_i) << outcome_registration_i;
  assign past = fresh_q[outcome_registration_i] ? '0 : past_stored;
  assign past_offset = fresh_q[outcome_registration_i] ? past_first : past_stored_offset;
  assign next_offset = past_offset + 8'(outcome_accepted_i);
  vlink_learn learn (
      .predictor_i, .now_i(now_q), .accepted_i(outcome_accepted_i), .history_i(past), .history_o(learnt)
  );

  vlink_owners #(.Bits(Bits)) owners (
      .clk_i,
      .write_i(enrol_i), .write_slot_i(free_entry),
      .link_i, .endpoint_i(target_i.endpoint), .any_endpoint_i(close_i), .found_o(found),
      .other_link_i(consider_link_i), .other_found_o(of_link),
      .link_slot_i(waker), .link_o(wake_link_o), .endpoint_slot_i(choice), .endpoint_o(endpoint)
  );

  vlink_table #(.Width(vlink_pkg::CoreBits + vlink_pkg::AddressBits + 8), .Bits(Bits)) bases (
      .clk_i, .rst_ni,
      .write_i(enrol_i), .write_address_i(free_entry), .write_data_i({target_i.core, target_i.address, ring_first_i}),
      .read_address_i(choice), .read_data_o({core, base, first})
  );

  vlink_table #(.Width(16), .Bits(Bits)) rings (
      .clk_i, .rst_ni,
      .write_i(enrol_i), .write_address_i(free_entry), .write_data_i({ring_lines_i, ring_first_i}),
      .read_address_i(outcome_registration_i), .read_data_o({lines, past_first})
  );

  vlink_table #(.Width($bits(learnt) + 8), .Bits(Bits), .Reads(2)) histories (
      .clk_i, .rst_ni,
      .write_i(outcome_valid_i), .write_address_i(outcome_registration_i),
      .write_data_i({learnt, next_offset == lines ? 8'd0 : next_offset}),
      .read_address_i({choice, outcome_registration_i}),
      .read_data_o({stored, stored_offset, past_stored, past_stored_offset})
  );

  always_ff @(posedge clk_i) begin
    if (defers) due_q[choice] <= now_q[15:0] + cycles_to_wait;
    ripe_q  <= (ripe_q | ringing) & ~(injects_o ? chosen : '0) & ~enrolled;
    fresh_q <= fresh_q & ~answered | enrolled;
    if (!rst_ni) begin
      now_q <= '0;
      last_waker_q <= '0;
      valid_q <= '0;
      injecting_q <= '0;
      timing_q <= '0;
      awake_q <= '0;
    end else begin
      now_q <= now_q + 1'b1;
      if (wake_ready_i) last_waker_q <= waker;
      valid_q <= valid_q & ~withdrawn | enrolled;
      injecting_q <= injecting_q & ~answered | (injects_o ? chosen : '0);
      timing_q <= (timing_q & ~ringing | (defers ? chosen : '0)) & ~withdrawn;
      awake_q <= (awake_q & ~woken | ringing | enrolled) & ~withdrawn;
      if (considers) assert (!injecting_q[choice]);
      if (outcome_valid_i) assert (injecting_q[outcome_registration_i]);
    end
  end
endmodule
