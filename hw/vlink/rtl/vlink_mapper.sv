// The link table and the three stages that map lines to consumers: read the link's row, decide, write back.
// It takes a token every cycle and never stalls, because both later stages forward their row to the first.
module vlink_mapper (
    input  logic                              clk_i,
    input  logic                              rst_ni,
    input  vlink_pkg::token_t                 token_i,
    input  logic [2**vlink_pkg::LinkBits-1:0] open_links_i,

    // Stage 2 and the link's injection.
    output vlink_pkg::link_t      link_o,
    input  logic                  flying_i,
    input  logic                  flown_accepted_i,
    input  vlink_pkg::line_slot_t flown_line_i,
    output logic                  land_o,
    output logic                  start_o,
    output vlink_pkg::line_slot_t start_line_o,
    output vlink_pkg::endpoint_t  start_endpoint_o,

    // Stage 2 and its oldest request.
    output vlink_pkg::request_slot_t request_o,
    input  vlink_pkg::target_t       request_target_i,
    input  logic                     request_withdrawn_i,

    // Stage 2 and its registrations.
    output logic                     consider_o,
    output vlink_pkg::registration_t turn_o,
    input  vlink_pkg::registration_t turn_i,
    input  logic                     speculates_i,
    input  vlink_pkg::target_t       speculation_target_i,
    input  logic                     speculation_again_i,

    // Stage 3.
    output vlink_pkg::decision_t decision_o,
    output vlink_pkg::target_t   target_o
);
  vlink_pkg::token_t token_q;
  vlink_pkg::row_t stored_row, read_row, row_q, next_row, written_row_q;
  vlink_pkg::target_t target;
  logic [2*vlink_pkg::LineSlotBits:0] next_lines;
  logic [2*vlink_pkg::RequestSlotBits:0] next_requests;
  logic writing_q, open, has_line, has_request, delivered, can_inject, demands, drops_request, drains, discards;

  // Stage 1.
  always_comb begin
    if (token_q.valid && token_q.link == token_i.link) read_row = next_row;
    else if (writing_q && decision_o.link == token_i.link) read_row = written_row_q;
    else read_row = stored_row;
  end

  // Stage 2. A rejected line goes back to the front of its list.
  assign link_o = token_q.link;
  assign open = open_links_i[token_q.link];
  assign land_o = token_q.valid && token_q.kind == vlink_pkg::NewOutcome;
  assign delivered = land_o && flown_accepted_i;
  assign can_inject = token_q.valid && open && has_line && (land_o || !flying_i);
  assign drops_request = token_q.valid && has_request && request_withdrawn_i;
  assign demands = can_inject && has_request && !request_withdrawn_i;
  assign consider_o = can_inject && !has_request;
  assign start_o = demands || speculates_i;
  assign drains = token_q.valid && !open && has_line;
  assign discards = drains && !delivered;  // Only one slot can be freed in a cycle.
  assign target = demands ? request_target_i : speculation_target_i;
  assign start_endpoint_o = target.endpoint;
  assign turn_o = row_q.turn;
  assign next_row = {next_lines, next_requests, turn_i};

  vlink_list #(.Bits(vlink_pkg::LineSlotBits)) lines (
      .clk_i, .rst_ni,
      .list_i(row_q.lines), .append_i(token_q.valid && token_q.kind == vlink_pkg::NewLine),
      .prepend_i(land_o && !flown_accepted_i), .slot_i(land_o ? flown_line_i : token_q.line),
      .any_o(has_line), .first_o(start_line_o), .take_i(start_o || discards), .list_o(next_lines)
  );

  vlink_list #(.Bits(vlink_pkg::RequestSlotBits)) requests (
      .clk_i, .rst_ni,
      .list_i(row_q.requests), .append_i(token_q.valid && token_q.kind == vlink_pkg::NewRequest),
      .prepend_i(1'b0), .slot_i(token_q.request),
      .any_o(has_request), .first_o(request_o), .take_i(demands || drops_request), .list_o(next_requests)
  );

  // Stage 3.
  vlink_table #(.Width($bits(row_q)), .Bits(vlink_pkg::LinkBits), .Cleared(1)) link_table (
      .clk_i, .rst_ni,
      .write_i(writing_q), .write_address_i(decision_o.link), .write_data_i(written_row_q),
      .read_address_i(token_i.link), .read_data_o(stored_row)
  );

  always_ff @(posedge clk_i) begin
    token_q <= rst_ni ? token_i : '0;
    row_q <= read_row;

    writing_q <= rst_ni && token_q.valid;
    written_row_q <= next_row;
    target_o <= target;
    decision_o.link <= token_q.link;
    decision_o.again <= rst_ni && (drains || drops_request || speculation_again_i);
    decision_o.injects <= rst_ni && start_o;
    decision_o.speculative <= speculates_i;
    decision_o.frees_line <= rst_ni && (delivered || discards);
    decision_o.discards <= rst_ni && discards;
    decision_o.frees_request <= rst_ni && (demands || drops_request);
    decision_o.line <= start_line_o;
    decision_o.freed_line <= delivered ? flown_line_i : start_line_o;
    decision_o.request <= request_o;
  end
endmodule
