// Follows the doorbells. Functions take turns at fetching a descriptor, while their buffers have room.
module card_fetcher #(
    parameter int VirtualBits = 40
) (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic                          start_i,
    input  logic                          doorbell_i,
    input  card_pkg::function_t           function_i,
    input  logic [31:0]                   tail_i,
    input  logic [63:0]                   ring_i,
    input  card_pkg::order_t              order_i,
    input  logic [card_pkg::FUNCTIONS-1:0] running_i,
    input  logic                          pause_i,
    output logic                          drained_o,  // No descriptor is on its way.
    output logic                          idle_o,

    output logic               request_valid_o,
    input  logic               request_ready_i,
    output card_pkg::request_t request_o,
    input  logic               response_valid_i,
    input  logic               response_error_i,
    input  logic [511:0]       response_i,

    output logic                command_valid_o,
    input  logic                command_ready_i,
    output card_pkg::function_t command_owner_o,
    output card_pkg::slot_t     command_slot_o,
    output card_pkg::command_t  command_o,

    // A function has finished with its buffer up to this slot.
    input  logic                freed_valid_i,
    output logic                freed_ready_o,
    input  card_pkg::function_t freed_owner_i,
    input  card_pkg::slot_t     freed_slot_i
);
  localparam int FunctionBits = card_pkg::FunctionBits;
  localparam int SlotBits = card_pkg::SlotBits;

  typedef enum logic [1:0] {Choose, Load, Fetch, Store} state_e;

  state_e state_q;
  card_pkg::function_t owner_q, next;
  card_pkg::slot_t consumed, buffered;
  card_pkg::fetcher_context_t own, updated;
  logic [31:0] tail, pending;
  logic [255:0] descriptor;
  logic running_q, next_valid, choose, wanted, past_ring, lookup_ready, store, freed;
  logic none_woken, none_fetching, bad_doorbell, bus_error;

  assign choose = state_q == Choose && !pause_i;
  assign pending = tail - own.fetched;
  assign buffered = own.fetched[SlotBits:0] - consumed;
  assign past_ring = pending > 32'd1 << own.order;
  assign wanted = running_q && !own.halted && pending != '0 && !buffered[SlotBits];

  // The registers, the cutter and this stage share write ports, in that order of rank.
  assign freed_ready_o = !start_i && !doorbell_i;
  assign freed = freed_valid_i && freed_ready_o;
  assign store = state_q == Store && freed_ready_o && !freed_valid_i;

  assign drained_o = state_q == Choose && none_fetching;
  assign idle_o = drained_o && none_woken;

  always_comb begin
    updated.ring = start_i ? ring_i : own.ring;
    updated.order = start_i ? order_i : own.order;
    updated.fetched = start_i ? '0 : own.fetched + 1'b1;
    updated.halted = !start_i && past_ring;
  end

  always_ff @(posedge clk_i) begin
    case (state_q)
      Choose: begin
        owner_q <= next;
        if (choose && next_valid) state_q <= Load;
      end
      Load: begin
        running_q <= running_i[owner_q];
        state_q   <= Fetch;
      end
      Fetch: begin
        if (!wanted) state_q <= Choose;
        else if (lookup_ready) state_q <= Store;
      end
      default: if (store) state_q <= Choose;
    endcase
    if (!rst_ni) state_q <= Choose;
  end

  run_queue #(.Bits(FunctionBits)) turns (
      .clk_i, .rst_ni,
      .wake_i(doorbell_i || freed || store && pending != 32'd1),
      .wake_id_i(doorbell_i ? function_i : freed ? freed_owner_i : owner_q),
      .valid_o(next_valid), .ready_i(choose), .id_o(next), .empty_o(none_woken)
  );

  ram #(.Width($bits(own)), .AddressBits(FunctionBits)) contexts (
      .clk_i,
      .write_i(start_i || store), .write_address_i(start_i ? function_i : owner_q), .write_data_i(updated),
      .read_i(state_q == Load), .read_address_i(owner_q), .read_data_o(own)
  );

  ram #(.Width(32), .AddressBits(FunctionBits)) tails (
      .clk_i,
      .write_i(start_i || doorbell_i), .write_address_i(function_i), .write_data_i(start_i ? 32'd0 : tail_i),
      .read_i(state_q == Load), .read_address_i(owner_q), .read_data_o(tail)
  );

  ram #(.Width(SlotBits + 1), .AddressBits(FunctionBits)) heads (
      .clk_i,
      .write_i(start_i || freed), .write_address_i(start_i ? function_i : freed_owner_i),
      .write_data_i(start_i ? (SlotBits + 1)'(0) : freed_slot_i),
      .read_i(state_q == Load), .read_address_i(owner_q), .read_data_o(consumed)
  );

  card_lookup #(.TagBits(FunctionBits + SlotBits + 2), .WordBits(256)) descriptors (
      .clk_i, .rst_ni,
      .valid_i(state_q == Fetch && wanted), .ready_o(lookup_ready), .read_i(1'b1),
      .address_i(card_pkg::in_ring(own.ring, own.order, own.fetched, 3'd5)),
      .tag_i({owner_q, own.fetched[SlotBits:0], past_ring}),
      .request_valid_o, .request_ready_i, .request_o, .response_valid_i, .response_error_i, .response_i,
      .valid_o(command_valid_o), .ready_i(command_ready_i), .tag_o({command_owner_o, command_slot_o, bad_doorbell}),
      .word_o(descriptor), .error_o(bus_error), .empty_o(none_fetching)
  );

  card_decoder #(.VirtualBits(VirtualBits)) decoder (
      .descriptor_i(descriptor), .bad_doorbell_i(bad_doorbell), .bus_error_i(bus_error), .command_o
  );
endmodule
