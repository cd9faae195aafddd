// Stands in for Yosys's memory cell, which is too large to solve at its real size. It keeps the word at one
// address, and any other reads as anything. The real memory is one of its behaviours, so a proof carries over.
(* techmap_celltype = "$mem_v2" *)
module one_word (RD_CLK, RD_EN, RD_ARST, RD_SRST, RD_ADDR, RD_DATA, WR_CLK, WR_EN, WR_ADDR, WR_DATA);
  parameter MEMID = "", SIZE = 1, OFFSET = 0, ABITS = 1, WIDTH = 1, INIT = 0;
  parameter RD_PORTS = 1, RD_CLK_ENABLE = 0, RD_CLK_POLARITY = 0, RD_TRANSPARENCY_MASK = 0;
  parameter RD_COLLISION_X_MASK = 0, RD_WIDE_CONTINUATION = 0, RD_CE_OVER_SRST = 0;
  parameter RD_ARST_VALUE = 0, RD_SRST_VALUE = 0, RD_INIT_VALUE = 0;
  parameter WR_PORTS = 1, WR_CLK_ENABLE = 0, WR_CLK_POLARITY = 0, WR_PRIORITY_MASK = 0, WR_WIDE_CONTINUATION = 0;

  input [RD_PORTS-1:0] RD_CLK, RD_EN, RD_ARST, RD_SRST;
  input [RD_PORTS*ABITS-1:0] RD_ADDR;
  output [RD_PORTS*WIDTH-1:0] RD_DATA;
  input WR_CLK;
  input [ABITS-1:0] WR_ADDR;
  input [WIDTH-1:0] WR_EN, WR_DATA;

  wire _TECHMAP_FAIL_ = WR_PORTS != 1 || RD_CLK_ENABLE != 0;

  (* keep *) wire [ABITS-1:0] kept_address;  // prove.sh connects it.
  reg [WIDTH-1:0] word;

  always @(posedge WR_CLK) if (WR_ADDR == kept_address) word <= word & ~WR_EN | WR_DATA & WR_EN;

  genvar port;
  for (port = 0; port < RD_PORTS; port = port + 1) begin : g_port
    wire [WIDTH-1:0] anything;
    \$anyseq #(.WIDTH(WIDTH)) source (.Y(anything));
    assign RD_DATA[port*WIDTH+:WIDTH] = RD_ADDR[port*ABITS+:ABITS] == kept_address ? word : anything;
  end
endmodule
