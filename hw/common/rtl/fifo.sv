// A queue in a RAM that takes and gives an item every cycle. An item can leave two cycles after it came.
// While `valid_o` is high, `count_o` items can leave back to back.
module fifo #(
    parameter int Width = 1,
    parameter int Depth = 2   // A power of two.
) (
    input  logic                   clk_i,
    input  logic                   rst_ni,
    input  logic                   valid_i,
    output logic                   ready_o,
    input  logic [      Width-1:0] data_i,
    output logic                   valid_o,
    input  logic                   ready_i,
    output logic [      Width-1:0] data_o,
    output logic [$clog2(Depth):0] count_o
);
  localparam int Bits = $clog2(Depth);

  logic [Bits-1:0] write_q, read_q;
  logic push, pop, load;

  assign ready_o = !count_o[Bits];
  assign push = valid_i && ready_o;
  assign pop = valid_o && ready_i;
  assign load = count_o != (Bits + 1)'(valid_o) && (!valid_o || ready_i);

  ram #(.Width(Width), .AddressBits(Bits)) items (
      .clk_i,
      .write_i(push), .write_address_i(write_q), .write_data_i(data_i),
      .read_i(load), .read_address_i(read_q), .read_data_o(data_o)
  );

  always_ff @(posedge clk_i) begin
    if (!rst_ni) begin
      write_q <= '0;
      read_q  <= '0;
      count_o <= '0;
      valid_o <= 1'b0;
    end else begin
      if (push) write_q <= write_q + 1'b1;
      if (load) read_q <= read_q + 1'b1;
      count_o <= count_o + (Bits + 1)'(push) - (Bits + 1)'(pop);
      valid_o <= load || (valid_o && !ready_i);
    end
  end
endmodule
