// Reads words of host memory, many at a time, and gives each back with its tag, in order.
// A tag that comes without `read_i` just keeps its place in line.
module card_lookup #(
    parameter int TagBits = 1,
    parameter int WordBits = 64,
    parameter int Depth = 32
) (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic               valid_i,
    output logic               ready_o,
    input  logic               read_i,
    input  logic [       63:0] address_i,
    input  logic [TagBits-1:0] tag_i,

    output logic               request_valid_o,
    input  logic               request_ready_i,
    output card_pkg::request_t request_o,
    input  logic               response_valid_i,
    input  logic               response_error_i,
    input  logic [511:0]       response_i,

    output logic                valid_o,
    input  logic                ready_i,
    output logic [ TagBits-1:0] tag_o,
    output logic [WordBits-1:0] word_o,   // Without a read, the same as the last time.
    output logic                error_o,
    output logic                empty_o
);
  localparam int LaneBits = $clog2(512 / WordBits);

  logic room, tag_valid, was_read, word_valid, unused_address, unused_lane_valid;
  logic [LaneBits-1:0] lane;
  logic [WordBits:0] answer, previous_q;
  logic [$clog2(Depth):0] count, unused_lanes, unused_words;

  assign request_valid_o = valid_i && read_i && room;
  assign request_o = {1'b0, address_i[63:card_pkg::LineBits], 4'd1};
  assign unused_address = ^address_i;
  assign ready_o = room && (!read_i || request_ready_i);
  assign valid_o = tag_valid && (!was_read || word_valid);
  assign {error_o, word_o} = was_read ? answer : previous_q;
  assign empty_o = count == '0;

  fifo #(.Width(TagBits + 1), .Depth(Depth)) tags (
      .clk_i, .rst_ni,
      .valid_i(valid_i && ready_o), .ready_o(room), .data_i({read_i, tag_i}),
      .valid_o(tag_valid), .ready_i(valid_o && ready_i), .data_o({was_read, tag_o}), .count_o(count)
  );

  reserved_fifo #(.Width(LaneBits), .Depth(Depth)) lanes (
      .clk_i, .rst_ni,
      .valid_i(request_valid_o && request_ready_i), .data_i(address_i[card_pkg::LineBits-1-:LaneBits]),
      .valid_o(unused_lane_valid), .ready_i(response_valid_i), .data_o(lane), .count_o(unused_lanes)
  );

  reserved_fifo #(.Width(WordBits + 1), .Depth(Depth)) words (
      .clk_i, .rst_ni,
      .valid_i(response_valid_i), .data_i({response_error_i, response_i[lane*WordBits+:WordBits]}),
      .valid_o(word_valid), .ready_i(valid_o && ready_i && was_read), .data_o(answer), .count_o(unused_words)
  );

  always_ff @(posedge clk_i) if (valid_o && ready_i && was_read) previous_q <= answer;
endmodule
