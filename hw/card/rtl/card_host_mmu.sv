// Translates a piece's host end through its function's table in host memory. Only the last entry is used
// again, and never across descriptors or a fence.
module card_host_mmu (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic             valid_i,
    output logic             ready_o,
    input  card_pkg::piece_t piece_i,
    input  logic             read_entry_i,
    input  logic [63:0]      entry_address_i,

    output logic               request_valid_o,
    input  logic               request_ready_i,
    output card_pkg::request_t request_o,
    input  logic               response_valid_i,
    input  logic               response_error_i,
    input  logic [511:0]       response_i,

    output logic             valid_o,
    input  logic             ready_i,
    output card_pkg::piece_t piece_o,
    output logic             idle_o
);
  localparam int PieceBits = card_pkg::PieceBits;

  card_pkg::piece_t piece;
  logic [63:0] entry;
  logic [63:PieceBits] frame;
  logic error, allowed, unused_entry;

  assign frame = entry[card_pkg::HOST_ENTRY_FRAME_LOW+:card_pkg::HOST_ENTRY_FRAME_BITS];
  assign allowed = piece.route.to_host ? entry[card_pkg::HOST_ENTRY_WRITE_LOW] : entry[card_pkg::HOST_ENTRY_READ_LOW];
  assign unused_entry = ^entry;

  always_comb begin
    piece_o = piece;
    if (piece.route.from_host) piece_o.source = {frame, piece.source[PieceBits-1:0]};
    if (piece.route.to_host) piece_o.destination = {frame, piece.destination[PieceBits-1:0]};
    if (piece.outcome.status == card_pkg::Ok && (piece.route.from_host || piece.route.to_host)) begin
      if (error) piece_o.outcome.status = card_pkg::BusError;
      else if (!allowed) piece_o.outcome.status = card_pkg::HostFault;
    end
  end

  card_lookup #(.TagBits($bits(piece)), .WordBits(64)) entries (
      .clk_i, .rst_ni,
      .valid_i, .ready_o, .read_i(read_entry_i), .address_i(entry_address_i), .tag_i(piece_i),
      .request_valid_o, .request_ready_i, .request_o, .response_valid_i, .response_error_i, .response_i,
      .valid_o, .ready_i, .tag_o(piece), .word_o(entry), .error_o(error), .empty_o(idle_o)
  );
endmodule
