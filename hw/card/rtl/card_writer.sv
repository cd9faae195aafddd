// Shifts each job's lines to the destination's alignment and writes them, a line every cycle.
// A burst starts only when all of its data is here, so it has no gaps and never holds a port while it waits.
module card_writer (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic           job_valid_i,
    input  card_pkg::job_t job_i,

    input  card_pkg::level_t host_level_i,
    output logic             host_take_o,
    input  logic [511:0]     host_line_i,
    input  logic             host_error_i,
    input  card_pkg::level_t memory_level_i,
    output logic             memory_take_o,
    input  logic [511:0]     memory_line_i,
    input  logic             memory_error_i,

    output logic               host_valid_o,
    input  logic               host_ready_i,
    output logic               memory_valid_o,
    input  logic               memory_ready_i,
    output card_pkg::request_t request_o,
    output logic [511:0]       data_o,
    output logic [63:0]        byteenable_o,

    // A job's last line has left, and the memory owes a response for each of so many bursts.
    output logic               written_o,
    output card_pkg::outcome_t outcome_o,
    output card_pkg::burst_t   bursts_o
);
  localparam int PageLineBits = card_pkg::PieceBits - card_pkg::LineBits;
  localparam int LevelBits = $clog2(card_pkg::BufferLines) + 1;

  card_pkg::job_t job;
  card_pkg::lines_t taken_q, sent_q, untaken, needed;
  card_pkg::level_t level;
  card_pkg::line_t line;
  card_pkg::burst_t burst, burst_left_q, bursts_q, bursts;
  logic [511:0] current;
  logic [503:0] previous_q;
  logic [$clog2(card_pkg::Pieces):0] unused_count;
  logic job_valid, advance, step, priming, writes, opens, take, ends, error, failed_q, failed, ended_q;

  function automatic logic [511:0] funnel(input logic [1015:0] window, input logic [5:0] bytes);
    funnel = 512'(window >> {bytes, 3'b0});
  endfunction

  assign level = job.route.from_host ? host_level_i : memory_level_i;
  assign current = job.route.from_host ? host_line_i : memory_line_i;
  assign error = job.route.from_host ? host_error_i : memory_error_i;

  assign untaken = job.lines_in - taken_q;
  assign line = {job.line[57:PageLineBits], job.line[PageLineBits-1:0] + sent_q[PageLineBits-1:0]};
  assign burst = card_pkg::burst_from(line[card_pkg::BurstBits-1:0], job.lines_out - sent_q);
  assign priming = job.straddles && taken_q == '0;
  assign writes = !priming && job.lines_out != '0;
  assign opens = writes && burst_left_q == '0;
  assign needed = priming ? 7'd1 : !opens ? 7'd0 : untaken < 7'(burst) ? untaken : 7'(burst);

  assign advance = (!host_valid_o || host_ready_i) && (!memory_valid_o || memory_ready_i);
  assign step = job_valid && advance && level >= LevelBits'(needed);
  assign take = step && untaken != '0;
  assign host_take_o = take && job.route.from_host;
  assign memory_take_o = take && !job.route.from_host;
  assign ends = !priming && sent_q + 7'(writes) == job.lines_out;
  assign failed = failed_q || untaken != '0 && error;
  assign bursts = bursts_q + 4'(opens && !job.route.to_host);
  assign written_o = ended_q && advance;

  always_ff @(posedge clk_i) begin
    if (advance) begin
      host_valid_o <= step && writes && job.route.to_host;
      memory_valid_o <= step && writes && !job.route.to_host;
      ended_q <= step && ends;
    end
    if (step) begin
      // What came with an error might be anybody's bytes.
      if (failed) data_o <= '0;
      else if (job.route.fill) data_o <= {8{job.pattern}};
      else data_o <= funnel({current, previous_q}, job.shift);
      if (take) previous_q <= error ? '0 : current[511:8];
      byteenable_o <= (sent_q == '0 ? {64{1'b1}} << job.first_byte : {64{1'b1}}) &
          (ends ? {64{1'b1}} >> ~job.last_byte : {64{1'b1}});
      if (opens) request_o <= {1'b1, line, burst};
      if (writes) burst_left_q <= (opens ? burst : burst_left_q) - 1'b1;
      outcome_o <= job.outcome;
      if (failed) outcome_o.status <= card_pkg::BusError;
      bursts_o <= bursts;
      taken_q <= taken_q + 7'(take);
      sent_q <= sent_q + 7'(writes);
      bursts_q <= bursts;
      failed_q <= failed;
    end
    if (!rst_ni || step && ends) begin
      taken_q <= '0;
      sent_q <= '0;
      bursts_q <= '0;
      burst_left_q <= '0;
      failed_q <= 1'b0;
    end
    if (!rst_ni) begin
      host_valid_o <= 1'b0;
      memory_valid_o <= 1'b0;
      ended_q <= 1'b0;
    end
  end

  reserved_fifo #(.Width($bits(job)), .Depth(card_pkg::Pieces)) jobs (
      .clk_i, .rst_ni,
      .valid_i(job_valid_i), .data_i(job_i),
      .valid_o(job_valid), .ready_i(step && ends), .data_o(job), .count_o(unused_count)
  );
endmodule
