// Waits until the memory has made a piece durable. After a descriptor's last piece it writes the completion,
// with the first fault that any of them met, and then interrupts if that is wanted.
module card_retirer (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic                start_i,
    input  logic                arm_i,
    input  card_pkg::function_t function_i,
    input  logic [31:0]         awaited_i,
    input  logic [63:0]         completions_i,
    input  card_pkg::order_t    order_i,

    input  logic               written_i,
    input  card_pkg::outcome_t outcome_i,
    input  card_pkg::burst_t   bursts_i,
    input  logic               durable_i,  // One more burst is.
    input  logic               durable_error_i,

    output logic               request_valid_o,
    input  logic               request_ready_i,
    output card_pkg::request_t request_o,
    output logic [63:0]        completion_o,
    output logic [63:0]        byteenable_o,

    output logic                interrupt_valid_o,
    input  logic                interrupt_ready_i,
    output card_pkg::function_t interrupt_function_o,

    output logic retired_o,
    output logic fence_retired_o
);
  localparam int FunctionBits = card_pkg::FunctionBits;
  localparam int Bursts = card_pkg::Pieces << card_pkg::PieceBits - card_pkg::LineBits - card_pkg::BurstBits;

  typedef enum logic [2:0] {Load, Collect, Complete, Decide, Interrupt, Store} state_e;

  state_e state_q;
  card_pkg::outcome_t outcome;
  card_pkg::burst_t bursts, collected_q;
  card_pkg::status_t status;
  card_pkg::retirer_context_t own, updated;
  logic [card_pkg::FUNCTIONS-1:0] armed;
  logic [63:0] address;
  logic [31:0] count, awaited;
  logic [$clog2(card_pkg::Pieces):0] unused_pieces;
  logic [$clog2(Bursts):0] unused_responses;
  logic valid, response_valid, response_error, collect, failed_q, store, wakes, unused_address;

  assign collect = state_q == Collect && collected_q != bursts;
  assign store = state_q == Store && !start_i;
  assign fence_retired_o = state_q == Load && valid && outcome.fence;
  assign retired_o = store || fence_retired_o;

  assign status = own.status != card_pkg::Ok ? own.status : failed_q ? card_pkg::BusError : outcome.status;
  assign count = own.completed + 32'(outcome.last);
  assign address = card_pkg::in_ring(own.completions, own.order, own.completed, 3'd3);
  assign unused_address = ^address[2:0];
  assign request_valid_o = state_q == Complete;
  assign request_o = {1'b1, address[63:card_pkg::LineBits], 4'd1};
  assign completion_o = 64'(count) << card_pkg::COMPLETION_COUNT_LOW | 64'(status) << card_pkg::COMPLETION_STATUS_LOW;
  assign byteenable_o = 64'hff << {address[card_pkg::LineBits-1:3], 3'b0};

  assign wakes = armed[outcome.owner] && count - awaited < 32'h8000_0000;
  assign interrupt_valid_o = state_q == Interrupt;
  assign interrupt_function_o = outcome.owner;

  always_comb begin
    updated.completions = start_i ? completions_i : own.completions;
    updated.order = start_i ? order_i : own.order;
    updated.completed = start_i ? '0 : count;
    updated.status = start_i || outcome.last ? card_pkg::Ok : status;
  end

  always_ff @(posedge clk_i) begin
    case (state_q)
      Load: begin
        collected_q <= '0;
        failed_q <= 1'b0;
        if (valid && !outcome.fence) state_q <= Collect;
      end
      Collect: begin
        if (!collect) begin
          state_q <= outcome.last ? Complete : Store;
        end else if (response_valid) begin
          collected_q <= collected_q + 1'b1;
          failed_q <= failed_q || response_error;
        end
      end
      Complete: if (request_ready_i) state_q <= Decide;
      // Only now: whoever arms later than this finds the completion on looking again.
      Decide: state_q <= outcome.interrupts || wakes ? Interrupt : Store;
      Interrupt: if (interrupt_ready_i) state_q <= Store;
      default: if (store) state_q <= Load;
    endcase
    if (!rst_ni) state_q <= Load;
  end

  reserved_fifo #(.Width($bits(outcome) + $bits(bursts)), .Depth(card_pkg::Pieces)) pieces (
      .clk_i, .rst_ni,
      .valid_i(written_i), .data_i({outcome_i, bursts_i}),
      .valid_o(valid), .ready_i(retired_o), .data_o({outcome, bursts}), .count_o(unused_pieces)
  );

  reserved_fifo #(.Width(1), .Depth(Bursts)) responses (
      .clk_i, .rst_ni,
      .valid_i(durable_i), .data_i(durable_error_i),
      .valid_o(response_valid), .ready_i(collect), .data_o(response_error), .count_o(unused_responses)
  );

  ram #(.Width($bits(own)), .AddressBits(FunctionBits)) contexts (
      .clk_i,
      .write_i(start_i || store), .write_address_i(start_i ? function_i : outcome.owner), .write_data_i(updated),
      .read_i(state_q == Load), .read_address_i(outcome.owner), .read_data_o(own)
  );

  // Arming as a completion leaves may meet the count from before, and so interrupt early.
  ram #(.Width(32), .AddressBits(FunctionBits)) awaited_counts (
      .clk_i,
      .write_i(arm_i), .write_address_i(function_i), .write_data_i(awaited_i),
      .read_i(state_q == Complete), .read_address_i(outcome.owner), .read_data_o(awaited)
  );

  // A restart leaves a function armed, which costs at most one needless interrupt.
  flags #(.Bits(FunctionBits)) arms (
      .clk_i, .rst_ni,
      .set_i(arm_i), .set_id_i(function_i),
      .clear_i(state_q == Decide && wakes), .clear_id_i(outcome.owner),
      .flags_o(armed)
  );
endmodule
