// Answers each packet in its own cycle, and says which operation goes ahead.
module vlink_port (
    input  logic             clk_i,
    input  logic             rst_ni,
    input  logic             valid_i,
    input  logic [2:0]       op_i,
    input  vlink_pkg::link_t link_i,
    input  vlink_pkg::ring_t ring_lines_i,
    input  vlink_pkg::ring_t ring_first_i,
    output logic [1:0]       answer_o,

    input  logic admits_line_i,
    input  logic admits_request_i,
    input  logic admits_registration_i,
    input  logic has_spare_i,          // In both buffers, like the next.
    input  logic drained_i,
    input  logic sweeping_i,           // The last withdrawal or close has yet to enter the pipeline.
    input  logic injects_to_sender_i,

    output logic push_o,
    output logic fetch_o,
    output logic enrol_o,
    output logic withdraw_o,           // Also for a close, which withdraws every endpoint.
    output logic open_o,
    output logic close_o,
    output logic [2**vlink_pkg::LinkBits-1:0] open_links_o
);
  logic [1:0] verdict;
  logic goes;

  always_comb begin
    case (op_i)
      vlink_pkg::Push: verdict = admits_line_i ? vlink_pkg::Accepted : vlink_pkg::Full;
      vlink_pkg::Fetch: verdict = admits_request_i ? vlink_pkg::Accepted : vlink_pkg::Full;
      vlink_pkg::Enrol: begin
        if (ring_first_i >= ring_lines_i) verdict = vlink_pkg::Fault;
        else verdict = admits_registration_i ? vlink_pkg::Accepted : vlink_pkg::Full;
      end
      vlink_pkg::Open: begin
        if (!drained_i) verdict = vlink_pkg::Busy;
        else verdict = has_spare_i ? vlink_pkg::Accepted : vlink_pkg::Full;
      end
      vlink_pkg::Withdraw, vlink_pkg::Close: verdict = sweeping_i ? vlink_pkg::Busy : vlink_pkg::Accepted;
      default: verdict = vlink_pkg::Fault;
    endcase
    if (open_links_o[link_i] == (op_i == vlink_pkg::Open)) verdict = vlink_pkg::Fault;
  end

  assign goes = valid_i && verdict == vlink_pkg::Accepted;
  assign push_o = goes && op_i == vlink_pkg::Push;
  assign fetch_o = goes && op_i == vlink_pkg::Fetch;
  assign enrol_o = goes && op_i == vlink_pkg::Enrol;
  assign open_o = goes && op_i == vlink_pkg::Open;
  assign close_o = goes && op_i == vlink_pkg::Close;
  assign withdraw_o = close_o || (goes && op_i == vlink_pkg::Withdraw);
  // A withdrawal takes effect at once, so that nothing new is sent while it waits for the last injection.
  assign answer_o = withdraw_o && !close_o && injects_to_sender_i ? vlink_pkg::Busy : verdict;

  flags #(.Bits(vlink_pkg::LinkBits)) open_links (
      .clk_i, .rst_ni,
      .set_i(open_o), .set_id_i(link_i), .clear_i(close_o), .clear_id_i(link_i), .flags_o(open_links_o)
  );
endmodule
