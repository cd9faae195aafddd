// What each predictor learns from the outcome of a speculative push. `tuned` is the thesis's Listing 3.
module vlink_learn (
    input  vlink_pkg::predictor_t predictor_i,
    input  vlink_pkg::time_t      now_i,
    input  logic                  accepted_i,
    input  vlink_pkg::history_t   history_i,
    output vlink_pkg::history_t   history_o
);
  // Wide enough that nothing overflows before it is bounded.
  logic [31:0] age, interval, old_delay, delay, deadline, limit, pace;
  logic unused_predictor;

  function automatic logic [31:0] least(input logic [31:0] a, input logic [31:0] b);
    least = a < b ? a : b;
  endfunction

  assign unused_predictor = ^predictor_i;
  assign age = now_i - history_i.last_fill;
  assign interval = least(age, 32'hffff);
  assign old_delay = 32'(history_i.delay);
  assign limit = 32'(predictor_i.max_delay);

  // For `paced`, one retried line may be a pause between bursts, so it takes two in a row to start a pace. After a
  // gap with nothing to push, the consumer has had time to empty its ring, and the pace ends.
  always_comb begin
    if (history_i.failed && old_delay == 0 && !history_i.retried) pace = '0;
    else if (history_i.failed) pace = least(interval, 2 * old_delay + 32'(predictor_i.step));
    else if (interval > 2 * old_delay + 32'(predictor_i.retry)) pace = '0;
    else pace = old_delay - least(old_delay, (old_delay >> predictor_i.haste) + 1);
  end

  always_comb begin
    delay = old_delay;
    deadline = 32'(history_i.deadline);
    case (predictor_i.kind)
      vlink_pkg::Adaptive: delay = accepted_i ? old_delay >> 1 : old_delay << 1 | 32'(old_delay == 0);
      vlink_pkg::Tuned: begin
        if (accepted_i) begin
          delay = interval - least(interval, 32'(predictor_i.tau));
          deadline = interval + 32'(predictor_i.zeta);
        end else begin
          delay = old_delay < deadline ? old_delay + 32'(predictor_i.delta) : old_delay << predictor_i.alpha;
        end
      end
      vlink_pkg::Paced: if (accepted_i) delay = pace;
      default: ;
    endcase
  end

  assign history_o = {
    accepted_i ? now_i : history_i.last_fill,
    16'(least(delay, limit)),
    16'(least(deadline, limit)),
    history_i.fills + 4'(accepted_i && history_i.fills != 4'hf),
    accepted_i ? history_i.failed : history_i.retried,
    !accepted_i
  };
endmodule
