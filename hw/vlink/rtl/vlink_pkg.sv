// The device's sizes, and what passes between its parts. ../twin/router.hpp explains the terms.
package vlink_pkg;
  localparam int LinkBits = 6;
  localparam int LineSlotBits = 6;  // The producer buffer has 2**LineSlotBits entries.
  localparam int RequestSlotBits = 6;  // The consumer buffer likewise.
  localparam int RegistrationBits = 6;  // And the speculation buffer.
  localparam int CoreBits = 6;
  localparam int EndpointBits = 12;
  localparam int AddressBits = 42;  // Addresses count lines of 64 bytes.

  localparam logic [2:0] Push = 0;
  localparam logic [2:0] Fetch = 1;
  localparam logic [2:0] Enrol = 2;
  localparam logic [2:0] Withdraw = 3;
  localparam logic [2:0] Open = 4;
  localparam logic [2:0] Close = 5;

  localparam logic [1:0] Accepted = 0;
  localparam logic [1:0] Full = 1;
  localparam logic [1:0] Busy = 2;
  localparam logic [1:0] Fault = 3;

  localparam logic [1:0] ZeroDelay = 0;
  localparam logic [1:0] Adaptive = 1;
  localparam logic [1:0] Tuned = 2;
  localparam logic [1:0] Paced = 3;

  // What a token brings to its link. With the last, the pipeline only looks for something to do.
  localparam logic [1:0] NewRequest = 0;
  localparam logic [1:0] NewLine = 1;
  localparam logic [1:0] NewOutcome = 2;
  localparam logic [1:0] Look = 3;

  typedef logic [LinkBits-1:0] link_t;
  typedef logic [LineSlotBits-1:0] line_slot_t;
  typedef logic [RequestSlotBits-1:0] request_slot_t;
  typedef logic [RegistrationBits-1:0] registration_t;
  typedef logic [CoreBits-1:0] core_t;
  typedef logic [EndpointBits-1:0] endpoint_t;
  typedef logic [AddressBits-1:0] address_t;
  typedef logic [7:0] ring_t;  // A count of lines, or a place among them.
  typedef logic [15:0] cycles_t;
  typedef logic [31:0] time_t;

  typedef struct packed {
    core_t core;
    endpoint_t endpoint;
    address_t address;
  } target_t;

  // As in ../twin/settings.hpp.
  typedef struct packed {
    logic [1:0] kind;
    cycles_t max_delay;
    cycles_t zeta;
    cycles_t tau;
    cycles_t delta;
    logic [3:0] alpha;
    logic [3:0] beta;
    cycles_t retry;
    cycles_t step;
    logic [3:0] patience;
    logic [3:0] haste;
  } predictor_t;

  // What a registration remembers of its pushes.
  typedef struct packed {
    time_t last_fill;
    cycles_t delay;
    cycles_t deadline;
    logic [3:0] fills;
    logic retried;  // The last accepted line had been rejected first.
    logic failed;
  } history_t;

  typedef struct packed {
    logic valid;
    logic [1:0] kind;
    link_t link;
    line_slot_t line;  // Of a NewLine.
    request_slot_t request;  // Of a NewRequest.
  } token_t;

  // A row of the link table. Each list is {not empty, head, tail}.
  typedef struct packed {
    logic [2*LineSlotBits:0] lines;
    logic [2*RequestSlotBits:0] requests;
    registration_t turn;  // The one considered last.
  } row_t;

  // What stage 2 leaves for stage 3.
  typedef struct packed {
    link_t link;
    logic again;  // The link needs another look.
    logic injects;
    logic speculative;
    logic frees_line;
    logic discards;
    logic frees_request;
    line_slot_t line;  // The one injected.
    line_slot_t freed_line;
    request_slot_t request;
  } decision_t;
endpackage
