// The one injection that each link may have under way, from stage 2 until its outcome has been through stage 2.
module vlink_flights (
    input  logic clk_i,
    input  logic rst_ni,

    // For stage 2, which may land one and start the next.
    input  vlink_pkg::link_t         link_i,
    output logic                     flying_o,
    output logic                     accepted_o,
    output vlink_pkg::line_slot_t    line_o,
    input  logic                     land_i,
    input  logic                     start_i,
    input  vlink_pkg::line_slot_t    line_i,
    input  vlink_pkg::endpoint_t     endpoint_i,
    input  logic                     speculative_i,
    input  vlink_pkg::registration_t registration_i,

    input  logic                     outcome_valid_i,
    input  vlink_pkg::link_t         outcome_link_i,
    input  logic                     outcome_accepted_i,
    output logic                     outcome_speculative_o,
    output vlink_pkg::registration_t outcome_registration_o,

    output logic             new_valid_o,  // Outcomes wait here for stage 1.
    input  logic             new_ready_i,
    output vlink_pkg::link_t new_link_o,

    input  vlink_pkg::link_t     sender_link_i,
    input  vlink_pkg::endpoint_t sender_i,
    output logic                 injects_to_sender_o
);
  localparam int Bits = vlink_pkg::LinkBits;

  logic [2**Bits-1:0] flying_q;
  vlink_pkg::endpoint_t receiver;

  assign flying_o = flying_q[link_i];
  assign injects_to_sender_o = (flying_q[sender_link_i] && receiver == sender_i) ||
      (start_i && link_i == sender_link_i && endpoint_i == sender_i);

  flags #(.Bits(Bits)) flying (
      .clk_i, .rst_ni, .set_i(start_i), .set_id_i(link_i), .clear_i(land_i), .clear_id_i(link_i), .flags_o(flying_q)
  );

  vlink_table #(.Width(vlink_pkg::LineSlotBits), .Bits(Bits)) lines (
      .clk_i, .rst_ni,
      .write_i(start_i), .write_address_i(link_i), .write_data_i(line_i),
      .read_address_i(link_i), .read_data_o(line_o)
  );

  vlink_table #(.Width(vlink_pkg::EndpointBits), .Bits(Bits)) receivers (
      .clk_i, .rst_ni,
      .write_i(start_i), .write_address_i(link_i), .write_data_i(endpoint_i),
      .read_address_i(sender_link_i), .read_data_o(receiver)
  );

  vlink_table #(.Width(vlink_pkg::RegistrationBits + 1), .Bits(Bits)) registrations (
      .clk_i, .rst_ni,
      .write_i(start_i), .write_address_i(link_i), .write_data_i({speculative_i, registration_i}),
      .read_address_i(outcome_link_i), .read_data_o({outcome_speculative_o, outcome_registration_o})
  );

  vlink_table #(.Width(1), .Bits(Bits)) outcomes (
      .clk_i, .rst_ni,
      .write_i(outcome_valid_i), .write_address_i(outcome_link_i), .write_data_i(outcome_accepted_i),
      .read_address_i(link_i), .read_data_o(accepted_o)
  );

  vlink_chain #(.Bits(Bits)) input_list (
      .clk_i, .rst_ni,
      .valid_i(outcome_valid_i), .slot_i(outcome_link_i),
      .valid_o(new_valid_o), .ready_i(new_ready_i), .slot_o(new_link_o)
  );

  always_ff @(posedge clk_i) begin
    if (rst_ni) begin
      if (outcome_valid_i) assert (flying_q[outcome_link_i]);
      if (land_i) assert (flying_o);
    end
  end
endmodule
