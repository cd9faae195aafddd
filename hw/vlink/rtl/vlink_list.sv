// The linked lists that run through one buffer, one for each link. Stage 2 may add a slot to a list and then take
// its first. The pointer that this changes is written in stage 3, and forwarded meanwhile.
module vlink_list #(
    parameter int Bits = 1
) (
    input  logic            clk_i,
    input  logic            rst_ni,
    input  logic [2*Bits:0] list_i,     // {not empty, head, tail}
    input  logic            append_i,
    input  logic            prepend_i,
    input  logic [Bits-1:0] slot_i,
    output logic            any_o,      // With the added slot, as is the next.
    output logic [Bits-1:0] first_o,
    input  logic            take_i,
    output logic [2*Bits:0] list_o
);
  logic filled, write_q;
  logic [Bits-1:0] head, tail, last, second, stored, from_q, to_q;

  assign {filled, head, tail} = list_i;
  assign any_o = filled || append_i || prepend_i;
  assign first_o = filled && !prepend_i ? head : slot_i;
  assign last = filled && !append_i ? tail : slot_i;
  assign list_o = take_i ? {first_o != last, second, last} : {any_o, first_o, last};

  always_comb begin
    if (prepend_i) second = head;
    else if (head == tail) second = slot_i;
    else if (write_q && from_q == head) second = to_q;
    else second = stored;
  end

  vlink_table #(.Width(Bits), .Bits(Bits)) next (
      .clk_i, .rst_ni,
      .write_i(write_q), .write_address_i(from_q), .write_data_i(to_q),
      .read_address_i(head), .read_data_o(stored)
  );

  always_ff @(posedge clk_i) begin
    write_q <= rst_ni && filled && (append_i || prepend_i);
    from_q <= prepend_i ? slot_i : tail;
    to_q <= prepend_i ? head : slot_i;
    if (rst_ni) assert (!(append_i && prepend_i) && (any_o || !take_i));
  end
endmodule
