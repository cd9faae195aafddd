// Starts the reads of each piece, far ahead of the writer, and then hands it on.
//
// Running ahead must not overtake a write to the same bytes. So a table, indexed by a hash of the page, has the
// number of the last piece that writes there, and a read waits until that piece has retired. A collision or a
// stale number only makes it wait.
module card_reader (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic             valid_i,
    output logic             ready_o,
    input  card_pkg::piece_t piece_i,

    output logic               host_valid_o,
    input  logic               host_ready_i,
    output logic               memory_valid_o,
    input  logic               memory_ready_i,
    output card_pkg::request_t request_o,

    output logic           job_valid_o,  // At most `Pieces` are unretired.
    output card_pkg::job_t job_o,
    input  logic           retired_i,
    output logic           idle_o
);
  localparam int LineBits = card_pkg::LineBits;
  localparam int PieceBits = card_pkg::PieceBits;
  localparam int HashBits = 9;
  localparam int NumberBits = 16;

  typedef enum logic [1:0] {Take, Wait, Read, Pass} state_e;

  state_e state_q;
  card_pkg::piece_t piece_q;
  card_pkg::lines_t lines_in, read_q;
  logic [PieceBits-LineBits-1:0] line_in_page;
  card_pkg::line_t line;
  card_pkg::burst_t burst;
  logic [NumberBits-1:0] passed_q, retired_q, unretired, last_writer;
  logic [LineBits-1:0] source_byte, first_byte;
  logic moves, reads, previous_read_q, straddles, resumes, accepted;

  function automatic logic [HashBits:0] bucket(input logic on_host, input logic [2*HashBits-1:0] page);
    bucket = {on_host, page[HashBits-1:0] ^ page[2*HashBits-1:HashBits]};
  endfunction

  function automatic logic [PieceBits-LineBits:0] lines_of(input logic [LineBits-1:0] first,
                                                           input logic [PieceBits:0] bytes);
    lines_of = (PieceBits - LineBits + 1)'(((PieceBits + 1)'(first) + bytes + (PieceBits + 1)'(63)) >> LineBits);
  endfunction

  assign unretired = passed_q - retired_q;
  assign ready_o = state_q == Take && 32'(unretired) < card_pkg::Pieces;
  assign idle_o = state_q == Take && unretired == '0;

  assign moves = !piece_q.outcome.fence && piece_q.outcome.status == card_pkg::Ok;
  assign reads = moves && !piece_q.route.fill;
  assign source_byte = piece_q.source[LineBits-1:0];
  assign first_byte = piece_q.destination[LineBits-1:0];
  assign straddles = reads && source_byte > first_byte;
  // The writer still has the line in which the last piece ended. That saves an unaligned copy a cycle a page.
  assign resumes = straddles && piece_q.follows && previous_read_q;
  assign lines_in = reads ? lines_of(source_byte, piece_q.bytes) - 7'(resumes) : '0;

  assign line_in_page = piece_q.source[PieceBits-1:LineBits] + read_q[PieceBits-LineBits-1:0] + 6'(resumes);
  assign line = {piece_q.source[63:PieceBits], line_in_page};
  assign burst = card_pkg::burst_from(line[card_pkg::BurstBits-1:0], lines_in - read_q);
  assign request_o = {1'b0, line, burst};
  assign host_valid_o = state_q == Read && piece_q.route.from_host;
  assign memory_valid_o = state_q == Read && !piece_q.route.from_host;
  assign accepted = piece_q.route.from_host ? host_ready_i : memory_ready_i;

  // The writer starts only after the last read, which lets a piece overlap itself.
  assign job_valid_o = state_q == Pass;

  always_comb begin
    job_o.outcome = piece_q.outcome;
    job_o.route = piece_q.route;
    job_o.pattern = piece_q.source;
    job_o.line = piece_q.destination[63:LineBits];
    job_o.lines_in = lines_in;
    job_o.lines_out = moves ? lines_of(first_byte, piece_q.bytes) : '0;
    job_o.first_byte = first_byte;
    job_o.last_byte = first_byte + piece_q.bytes[LineBits-1:0] - 1'b1;
    job_o.shift = source_byte - first_byte - 1'b1;
    job_o.straddles = straddles && !resumes;
  end

  always_ff @(posedge clk_i) begin
    case (state_q)
      Take: begin
        piece_q <= piece_i;
        read_q  <= '0;
        if (valid_i && ready_o) state_q <= Wait;
      end
      Wait: begin
        if (lines_in == '0) state_q <= Pass;
        else if (last_writer - retired_q >= unretired) state_q <= Read;
      end
      Read: begin
        if (accepted) begin
          read_q <= read_q + 7'(burst);
          if (read_q + 7'(burst) == lines_in) state_q <= Pass;
        end
      end
      default: begin
        passed_q <= passed_q + 1'b1;
        previous_read_q <= reads;
        state_q <= Take;
      end
    endcase
    if (retired_i) retired_q <= retired_q + 1'b1;
    if (!rst_ni) begin
      state_q   <= Take;
      passed_q  <= '0;
      retired_q <= '0;
    end
  end

  ram #(.Width(NumberBits), .AddressBits(HashBits + 1)) last_writers (
      .clk_i,
      .write_i(job_valid_o && moves), .write_data_i(passed_q),
      .write_address_i(bucket(piece_q.route.to_host, piece_q.destination[PieceBits+2*HashBits-1:PieceBits])),
      .read_i(state_q == Take), .read_data_o(last_writer),
      .read_address_i(bucket(piece_i.route.from_host, piece_i.source[PieceBits+2*HashBits-1:PieceBits]))
  );
endmodule
