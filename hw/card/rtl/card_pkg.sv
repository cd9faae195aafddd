// What passes between the card's stages.
package card_pkg;
  `include "card_interface.svh"

  localparam int FunctionBits = $clog2(FUNCTIONS);
  localparam int SpaceBits = $clog2(SPACES);
  localparam int AddressBits = ADDRESS_BITS;
  localparam int LineBits = 6;  // A line is the 64 bytes of one beat.
  localparam int PieceBits = $clog2(HOST_PAGE_BYTES);
  localparam int BurstBits = 3;  // A burst stays within an aligned group of 8 lines.
  localparam int SlotBits = 4;  // Each function has a buffer of 16 commands.
  localparam int Pieces = 32;  // How many may be between their reading and their retiring.
  localparam int BufferLines = 512;  // For each side; they cover 2 microseconds of latency.

  typedef logic [FunctionBits-1:0] function_t;
  typedef logic [SpaceBits-1:0] space_t;
  typedef logic [SlotBits:0] slot_t;  // A position in a function's buffer, with a bit for the lap.
  typedef logic [START_RING_ORDER_BITS-1:0] order_t;
  typedef logic [AddressBits-PieceBits:0] host_pages_t;
  typedef logic [63-LineBits:0] line_t;
  typedef logic [PieceBits-LineBits:0] lines_t;
  typedef logic [BurstBits:0] burst_t;
  typedef logic [$clog2(BufferLines):0] level_t;
  typedef logic [2:0] status_t;

  localparam logic [2:0] Ok = 3'(STATUS_OK);
  localparam logic [2:0] BadDescriptor = 3'(STATUS_BAD_DESCRIPTOR);
  localparam logic [2:0] BadRange = 3'(STATUS_BAD_RANGE);
  localparam logic [2:0] CardFault = 3'(STATUS_CARD_FAULT);
  localparam logic [2:0] HostFault = 3'(STATUS_HOST_FAULT);
  localparam logic [2:0] BadDoorbell = 3'(STATUS_BAD_DOORBELL);
  localparam logic [2:0] BusError = 3'(STATUS_BUS_ERROR);

  // With none of these, both ends are on the card.
  typedef struct packed {
    logic from_host;
    logic to_host;
    logic fill;
  } route_t;

  // A descriptor that has been checked.
  typedef struct packed {
    route_t route;
    logic interrupts;
    status_t status;
    logic [AddressBits-1:0] destination;
    logic [63:0] source;
    logic [AddressBits:0] length;
  } command_t;

  // What becomes of a piece when it retires. One that is not Ok touches no memory.
  typedef struct packed {
    logic fence;  // It only marks a point in the pipeline.
    function_t owner;
    logic last;  // Of its descriptor.
    logic interrupts;
    status_t status;
  } outcome_t;

  // A part of a command that stays within 4 KiB pages at both ends.
  typedef struct packed {
    outcome_t outcome;
    route_t route;
    logic [63:0] destination;
    logic [63:0] source;
    logic [PieceBits:0] bytes;
    logic follows;  // It starts where the piece just before it ends, in the same descriptor.
  } piece_t;

  // A piece whose reads are under way, as the writer needs it.
  typedef struct packed {
    outcome_t outcome;
    route_t route;
    logic [63:0] pattern;
    line_t line;
    lines_t lines_in;
    lines_t lines_out;
    logic [LineBits-1:0] first_byte;
    logic [LineBits-1:0] last_byte;
    logic [LineBits-1:0] shift;
    logic straddles;  // The first line out needs two lines in.
  } job_t;

  // A client's use of a port, held until it is accepted.
  typedef struct packed {
    logic write;
    line_t line;
    burst_t lines;
  } request_t;
  localparam int RequestBits = 1 + (64 - LineBits) + (BurstBits + 1);

  // What three stages keep for each function.
  typedef struct packed {
    logic [63:0] ring;
    order_t order;
    logic [31:0] fetched;
    logic halted;
  } fetcher_context_t;

  typedef struct packed {
    space_t space;
    logic [63:0] host_table;
    host_pages_t host_pages;
    slot_t consumed;
    logic [AddressBits:0] done;  // Bytes of the current command.
    logic [PieceBits:0] spent;  // Of the turn.
  } cutter_context_t;

  typedef struct packed {
    logic [63:0] completions;
    order_t order;
    logic [31:0] completed;
    status_t status;
  } retirer_context_t;

  // The longest burst from a line with these low bits.
  function automatic logic [BurstBits:0] burst_from(input logic [BurstBits-1:0] line,
                                                    input logic [PieceBits-LineBits:0] left);
    logic [BurstBits:0] room;
    room = {1'b0, ~line} + 1'b1;
    burst_from = left < (PieceBits - LineBits + 1)'(room) ? left[BurstBits:0] : room;
  endfunction

  // The byte at which item `count` of a ring lies.
  function automatic logic [63:0] in_ring(input logic [63:0] base, input logic [4:0] order,
                                          input logic [31:0] count, input logic [2:0] item_bits);
    in_ring = base + ({32'b0, count & ~(32'hffffffff << order)} << item_bits);
  endfunction
endpackage
