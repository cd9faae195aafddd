// Shares an Avalon-MM host port among clients, a burst at a time, and tells whose each response is.
// A writer is ready once for each line, and a reader once for its burst.
module card_port #(
    parameter int Clients = 2,
    parameter int PendingReads = 64
) (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic [                      Clients-1:0] valid_i,
    output logic [                      Clients-1:0] ready_o,
    input  logic [Clients*card_pkg::RequestBits-1:0] request_i,
    output logic [              $clog2(Clients)-1:0] client_o,  // Whose write data belongs on the bus.
    output logic [                      Clients-1:0] response_valid_o,
    output logic                                     response_error_o,
    output logic [                            511:0] response_o,

    output logic [63:0]      address_o,
    output logic             read_o,
    output logic             write_o,
    output card_pkg::burst_t burstcount_o,
    input  logic             waitrequest_i,
    input  logic             readdatavalid_i,
    input  logic [511:0]     readdata_i,
    input  logic [1:0]       response_i
);
  localparam int RequestBits = card_pkg::RequestBits;

  card_pkg::request_t request;
  card_pkg::burst_t written_q, answered_q, expected;
  logic [$clog2(Clients)-1:0] reader;
  logic [$clog2(PendingReads):0] unused_count;
  logic [Clients-1:0] eligible;
  logic room, active, accepted, closes, reader_valid, response_q, answered;

  for (genvar client = 0; client < Clients; client++) begin : g_client
    // A request's top bit says that it writes.
    assign eligible[client] = valid_i[client] && (room || request_i[(client+1)*RequestBits-1]);
  end

  assign request = request_i[client_o*RequestBits+:RequestBits];
  assign active = eligible[client_o];
  assign accepted = active && !waitrequest_i;
  assign closes = !request.write || written_q + 1'b1 == request.lines;
  assign ready_o = Clients'(accepted) << client_o;

  assign address_o = {request.line, 6'b0};
  assign burstcount_o = request.lines;
  assign read_o = active && !request.write;
  assign write_o = active && request.write;

  assign response_valid_o = Clients'(response_q) << reader;
  assign answered = response_q && answered_q + 1'b1 == expected;

  always_ff @(posedge clk_i) begin
    if (accepted) written_q <= closes ? '0 : written_q + 1'b1;
    if (response_q) answered_q <= answered ? '0 : answered_q + 1'b1;
    response_q <= readdatavalid_i;
    if (readdatavalid_i) begin
      response_o <= readdata_i;
      response_error_o <= response_i != '0;
    end
    if (!rst_ni) begin
      written_q  <= '0;
      answered_q <= '0;
      response_q <= 1'b0;
    end
  end

  round_robin #(.Count(Clients)) arbiter (
      .clk_i, .rst_ni, .request_i(eligible), .keep_i(active && !(accepted && closes)), .choice_o(client_o)
  );

  fifo #(.Width($bits(reader) + $bits(expected)), .Depth(PendingReads)) readers (
      .clk_i, .rst_ni,
      .valid_i(read_o && !waitrequest_i), .ready_o(room), .data_i({client_o, request.lines}),
      .valid_o(reader_valid), .ready_i(answered), .data_o({reader, expected}), .count_o(unused_count)
  );

  always_ff @(posedge clk_i) if (rst_ni && response_q) assert (reader_valid);
endmodule
