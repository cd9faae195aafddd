// The registers of all functions. It takes an access every other cycle and never waits for the engine, so no
// process can stall the link through it, nor crowd the other wakers out of a run queue.
module card_registers #(
    parameter int PageBits = 34,
    parameter int VirtualBits = 40,
    parameter int PhysicalBits = 38
) (
    input  logic clk_i,
    input  logic rst_ni,

    input  logic [20:0] bar_address_i,
    input  logic        bar_read_i,
    input  logic        bar_write_i,
    input  logic [63:0] bar_writedata_i,
    input  logic [ 7:0] bar_byteenable_i,
    output logic        bar_waitrequest_o,
    output logic [63:0] bar_readdata_o,
    output logic        bar_readdatavalid_o,

    // At most one of these pulses at a time, with `word_o`. All but the first are about `function_o`.
    output logic                set_entry_o,
    output logic                doorbell_o,
    output logic                arm_o,
    output logic                start_o,
    output card_pkg::function_t function_o,
    output logic [63:0]         word_o,

    // For `start_o`.
    output card_pkg::space_t      space_o,
    output card_pkg::order_t      order_o,
    output logic [63:0]           ring_o,
    output logic [63:0]           completions_o,
    output logic [63:0]           host_table_o,
    output card_pkg::host_pages_t host_pages_o,

    output logic [card_pkg::FUNCTIONS-1:0] running_o,
    output logic                          fence_wanted_o,
    output logic                          fence_under_way_o,
    input  logic                          fence_sent_i,
    input  logic                          fence_retired_i
);
  localparam int WindowBits = $clog2(card_pkg::WINDOW_BYTES);
  localparam int FunctionBits = card_pkg::FunctionBits;

  card_pkg::function_t window_q;
  logic [WindowBits-1:0] offset_q;
  logic read_q, write_q, physical, privileged, stop;
  logic [63:0] geometry;
  int offset;

  assign offset = 32'(offset_q);
  assign bar_waitrequest_o = read_q || write_q;
  assign physical = window_q == '0;
  assign privileged = write_q && physical;

  assign doorbell_o = write_q && offset == card_pkg::REG_DOORBELL;
  assign arm_o = write_q && offset == card_pkg::REG_ARM;
  assign set_entry_o = privileged && offset == card_pkg::REG_MMU;
  assign stop = privileged && offset == card_pkg::REG_STOP;
  assign start_o = privileged && offset == card_pkg::REG_START && !running_o[function_o] &&
      32'(order_o) <= card_pkg::MAX_RING_ORDER;
  assign function_o = offset == card_pkg::REG_START ? word_o[card_pkg::START_FUNCTION_LOW+:FunctionBits] : window_q;
  assign space_o = word_o[card_pkg::START_SPACE_LOW+:card_pkg::SpaceBits];
  assign order_o = word_o[card_pkg::START_RING_ORDER_LOW+:card_pkg::START_RING_ORDER_BITS];
  assign geometry = 64'(PageBits) << card_pkg::GEOMETRY_PAGE_BITS_LOW |
      64'(VirtualBits) << card_pkg::GEOMETRY_VIRTUAL_BITS_LOW |
      64'(PhysicalBits) << card_pkg::GEOMETRY_PHYSICAL_BITS_LOW;

  flags #(.Bits(FunctionBits)) running (
      .clk_i, .rst_ni,
      .set_i(start_o), .set_id_i(function_o),
      .clear_i(stop), .clear_id_i(word_o[card_pkg::STOP_FUNCTION_LOW+:FunctionBits]),
      .flags_o(running_o)
  );

  always_ff @(posedge clk_i) begin
    {window_q, offset_q} <= bar_address_i;
    word_o <= bar_writedata_i;
    read_q <= rst_ni && !bar_waitrequest_o && bar_read_i;
    write_q <= rst_ni && !bar_waitrequest_o && bar_write_i && bar_byteenable_i == '1;

    if (privileged && offset == card_pkg::REG_RING) ring_o <= word_o;
    if (privileged && offset == card_pkg::REG_COMPLETIONS) completions_o <= word_o;
    if (privileged && offset == card_pkg::REG_HOST_TABLE) host_table_o <= word_o;
    if (privileged && offset == card_pkg::REG_HOST_PAGES) host_pages_o <= word_o[$bits(host_pages_o)-1:0];

    fence_wanted_o <= rst_ni && (privileged && offset == card_pkg::REG_FENCE || fence_wanted_o && !fence_sent_i);
    fence_under_way_o <= rst_ni && (fence_sent_i || fence_under_way_o && !fence_retired_i);

    bar_readdatavalid_o <= rst_ni && read_q;
    case (offset)
      card_pkg::REG_ID: bar_readdata_o <= 64'(card_pkg::MAGIC);
      card_pkg::REG_GEOMETRY: bar_readdata_o <= geometry;
      card_pkg::REG_RUNNING: bar_readdata_o <= 64'(running_o[window_q]);
      card_pkg::REG_FENCE: bar_readdata_o <= {63'b0, physical && (fence_wanted_o || fence_under_way_o)};
      default: bar_readdata_o <= '0;
    endcase
  end
endmodule
