// Buffers each function's commands, cuts them into pieces and translates their card addresses.
//
// Functions take turns of 4 KiB, and what one overdraws comes off its next turn. So busy functions move equally
// many bytes whatever their copies' sizes, and the longest command delays another function by only a piece.
module card_cutter #(
    parameter int PageBits = 34,
    parameter int VirtualBits = 40,
    parameter int PhysicalBits = 38
) (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic                          set_entry_i,
    input  logic [63:0]                   word_i,
    input  logic                          start_i,
    input  card_pkg::function_t           function_i,
    input  card_pkg::space_t              space_i,
    input  logic [63:0]                   host_table_i,
    input  card_pkg::host_pages_t         host_pages_i,
    input  logic [card_pkg::FUNCTIONS-1:0] running_i,
    input  logic                          fence_i,
    output logic                          fence_sent_o,
    output logic                          idle_o,

    input  logic                command_valid_i,
    output logic                command_ready_o,
    input  card_pkg::function_t command_owner_i,
    input  card_pkg::slot_t     command_slot_i,
    input  card_pkg::command_t  command_i,

    output logic                freed_valid_o,
    input  logic                freed_ready_i,
    output card_pkg::function_t freed_owner_o,
    output card_pkg::slot_t     freed_slot_o,

    // The piece's host end is still to be translated: by the entry at this address, or else by the last one read.
    output logic             piece_valid_o,
    input  logic             piece_ready_i,
    output card_pkg::piece_t piece_o,
    output logic             read_entry_o,
    output logic [63:0]      entry_address_o
);
  localparam int FunctionBits = card_pkg::FunctionBits;
  localparam int AddressBits = card_pkg::AddressBits;
  localparam int PieceBits = card_pkg::PieceBits;
  localparam int SlotBits = card_pkg::SlotBits;

  typedef enum logic [3:0] {Choose, Load, Resume, Next, Locate, Cut, Translate, Emit, Store, Fence} state_e;
  typedef logic [PieceBits:0] bytes_t;

  state_e state_q;
  card_pkg::function_t owner_q, next;
  card_pkg::slot_t arrived;
  card_pkg::command_t command;
  card_pkg::status_t status;
  card_pkg::cutter_context_t loaded, own_q, updated;
  logic [AddressBits-1:0] source_q, destination_q;
  logic [AddressBits:0] left, left_q;
  logic [AddressBits-PieceBits-1:0] host_page, known_page_q;
  logic [2*PhysicalBits-1:0] physical;
  logic [1:0] allowed;
  bytes_t source_room, destination_room, room, bytes, bytes_q;
  logic running_q, next_valid, choose, none_woken, arrive, more, store, backward, uses_host, last;
  logic continues_q;  // The last piece of any function was of this command.

  // The bytes from an address to the end of its page or, going backward, from the page's start up to it.
  function automatic logic [PieceBits:0] room_at(input logic [PieceBits-1:0] offset, input logic reversed);
    room_at = {1'b0, reversed ? offset - 1'b1 : ~offset} + 1'b1;
  endfunction

  assign choose = state_q == Choose && !fence_i;
  assign more = own_q.consumed != arrived;
  assign freed_valid_o = state_q == Store;
  assign freed_owner_o = owner_q;
  assign freed_slot_o = own_q.consumed;
  assign store = freed_valid_o && freed_ready_i;
  assign command_ready_o = !start_i && !store;
  assign arrive = command_valid_i && command_ready_o;
  assign idle_o = state_q == Choose && none_woken;

  // A move to a higher address starts at its end, so that it reads each byte before overwriting it.
  assign backward = command.route == '0 && command.destination > command.source[AddressBits-1:0];
  assign left = command.length - own_q.done;
  assign destination_room = room_at(destination_q[PieceBits-1:0], backward);
  assign source_room = room_at(source_q[PieceBits-1:0], backward);
  assign room = command.route.fill || destination_room < source_room ? destination_room : source_room;
  assign bytes = left_q < (AddressBits + 1)'(room) ? left_q[PieceBits:0] : room;

  assign uses_host = command.route.from_host || command.route.to_host;
  assign host_page = command.route.to_host ? destination_q[AddressBits-1:PieceBits] : source_q[AddressBits-1:PieceBits];
  assign last = status != card_pkg::Ok || left_q == (AddressBits + 1)'(bytes_q);
  assign piece_valid_o = state_q == Emit || state_q == Fence;
  assign fence_sent_o = state_q == Choose && fence_i;
  assign read_entry_o = state_q == Emit && status == card_pkg::Ok && uses_host &&
      !(continues_q && host_page == known_page_q);
  assign entry_address_o = own_q.host_table + 64'({host_page, 3'b0});

  always_comb begin
    if (command.status != card_pkg::Ok) status = command.status;
    else if (!command.route.to_host && !allowed[1]) status = card_pkg::CardFault;
    else if (!command.route.from_host && !command.route.fill && !allowed[0]) status = card_pkg::CardFault;
    else if (uses_host && {1'b0, host_page} >= own_q.host_pages) status = card_pkg::HostFault;
    else status = card_pkg::Ok;
  end

  always_comb begin
    piece_o.outcome.fence = state_q == Fence;
    piece_o.outcome.owner = owner_q;
    piece_o.outcome.last = last;
    piece_o.outcome.interrupts = command.interrupts;
    piece_o.outcome.status = status;
    piece_o.route = command.route;
    piece_o.bytes = bytes_q;
    piece_o.follows = continues_q && !backward;
    piece_o.destination = command.route.to_host ? 64'(destination_q) : 64'(physical[PhysicalBits+:PhysicalBits]);
    if (command.route.fill) piece_o.source = command.source;
    else if (command.route.from_host) piece_o.source = 64'(source_q);
    else piece_o.source = 64'(physical[0+:PhysicalBits]);
  end

  always_comb begin
    updated = own_q;
    updated.spent = own_q.spent[PieceBits] ? {1'b0, own_q.spent[PieceBits-1:0]} : '0;
    if (start_i) begin
      updated = '0;
      updated.space = space_i;
      updated.host_table = host_table_i;
      updated.host_pages = host_pages_i;
    end
  end

  always_ff @(posedge clk_i) begin
    case (state_q)
      Choose: begin
        if (fence_i) begin
          continues_q <= 1'b0;
          state_q <= Fence;
        end else if (next_valid) begin
          continues_q <= continues_q && next == owner_q;
          owner_q <= next;
          state_q <= Load;
        end
      end
      Load: begin
        running_q <= running_i[owner_q];
        state_q   <= Resume;
      end
      Resume: begin
        own_q <= loaded;
        state_q <= running_q ? Next : Choose;
      end
      Next: state_q <= more && !own_q.spent[PieceBits] ? Locate : Store;
      Locate: begin
        left_q <= left;
        source_q <= command.source[AddressBits-1:0] + (backward ? left[AddressBits-1:0] : own_q.done[AddressBits-1:0]);
        destination_q <= command.destination + (backward ? left[AddressBits-1:0] : own_q.done[AddressBits-1:0]);
        state_q <= Cut;
      end
      Cut: begin
        bytes_q <= bytes;
        if (backward) begin
          source_q <= source_q - AddressBits'(bytes);
          destination_q <= destination_q - AddressBits'(bytes);
        end
        state_q <= Translate;
      end
      Translate: state_q <= Emit;
      Emit: begin
        if (piece_ready_i) begin
          own_q.spent <= own_q.spent + bytes_q;
          own_q.done <= last ? '0 : own_q.done + (AddressBits + 1)'(bytes_q);
          own_q.consumed <= own_q.consumed + (SlotBits + 1)'(last);
          continues_q <= !last;
          known_page_q <= host_page;
          state_q <= Next;
        end
      end
      Store: if (store) state_q <= Choose;
      default: if (piece_ready_i) state_q <= Choose;
    endcase
    if (!rst_ni) begin
      state_q <= Choose;
      continues_q <= 1'b0;
    end
  end

  run_queue #(.Bits(FunctionBits)) turns (
      .clk_i, .rst_ni,
      .wake_i(arrive || store && more), .wake_id_i(store ? owner_q : command_owner_i),
      .valid_o(next_valid), .ready_i(choose), .id_o(next), .empty_o(none_woken)
  );

  ram #(.Width($bits(own_q)), .AddressBits(FunctionBits)) contexts (
      .clk_i,
      .write_i(start_i || store), .write_address_i(start_i ? function_i : owner_q), .write_data_i(updated),
      .read_i(state_q == Load), .read_address_i(owner_q), .read_data_o(loaded)
  );

  ram #(.Width(SlotBits + 1), .AddressBits(FunctionBits)) tails (
      .clk_i,
      .write_i(start_i || arrive), .write_address_i(start_i ? function_i : command_owner_i),
      .write_data_i(start_i ? (SlotBits + 1)'(0) : command_slot_i + 1'b1),
      .read_i(state_q == Load), .read_address_i(owner_q), .read_data_o(arrived)
  );

  ram #(.Width($bits(command)), .AddressBits(FunctionBits + SlotBits)) commands (
      .clk_i,
      .write_i(arrive), .write_address_i({command_owner_i, command_slot_i[SlotBits-1:0]}), .write_data_i(command_i),
      .read_i(state_q == Next), .read_address_i({owner_q, own_q.consumed[SlotBits-1:0]}), .read_data_o(command)
  );

  card_mmu #(.PageBits(PageBits), .VirtualBits(VirtualBits), .PhysicalBits(PhysicalBits)) mmu (
      .clk_i,
      .set_i(set_entry_i), .set_word_i(word_i),
      .valid_i({2{state_q == Translate}}), .write_i(2'b10), .space_i({2{own_q.space}}),
      .address_i({destination_q[VirtualBits-1:0], source_q[VirtualBits-1:0]}),
      .allowed_o(allowed), .address_o(physical)
  );
endmodule
