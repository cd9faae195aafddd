// How many cycles a line that is ready now waits for its speculative push. `tuned` is the thesis's Listing 4.
module vlink_predict (
    input  vlink_pkg::predictor_t predictor_i,
    input  vlink_pkg::time_t      now_i,
    input  vlink_pkg::history_t   history_i,
    output vlink_pkg::cycles_t    wait_o
);
  vlink_pkg::time_t age;
  vlink_pkg::cycles_t elapsed, delay, halved, remaining, share, retry, tuned, unbounded;
  logic unused_fields;

  assign unused_fields = ^{predictor_i, history_i.retried};
  assign age = now_i - history_i.last_fill;
  assign elapsed = age[31:16] != '0 ? 16'hffff : age[15:0];
  assign delay = history_i.delay;
  assign remaining = elapsed < delay ? delay - elapsed : '0;
  assign share = elapsed >> predictor_i.patience;
  assign retry = share > predictor_i.retry ? share : predictor_i.retry;
  // The thesis leaves its hash open. Parity halves the delay every other time.
  assign halved = delay >> (^(delay ^ now_i[15:0]));

  always_comb begin
    if (history_i.fills < predictor_i.beta) tuned = history_i.failed ? predictor_i.delta : '0;
    else if (elapsed < halved) tuned = halved - elapsed;
    else if (elapsed < delay || !history_i.failed) tuned = remaining;
    else tuned = elapsed < history_i.deadline ? predictor_i.delta : delay;

    case (predictor_i.kind)
      vlink_pkg::ZeroDelay: unbounded = '0;
      vlink_pkg::Adaptive: unbounded = delay;
      vlink_pkg::Tuned: unbounded = tuned;
      vlink_pkg::Paced: unbounded = history_i.failed ? retry : remaining;
    endcase
  end

  assign wait_o = unbounded < predictor_i.max_delay ? unbounded : predictor_i.max_delay;
endmodule
