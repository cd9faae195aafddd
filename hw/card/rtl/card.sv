// The offload card, between the vendor's PCIe block and memory controller. docs/card-hardware.md has the contract.
//
//   registers -> fetcher -> cutter -> host MMU -> reader -> writer -> retirer
//
// After the cutter all functions' pieces share one pipeline, in which none overtakes another.
module card #(
    parameter int PageBits = 34,
    parameter int VirtualBits = 40,
    parameter int PhysicalBits = 38
) (
    input  logic clk_i,
    input  logic rst_ni,
    output logic idle_o,  // Nothing will happen until a register is written.

    // Avalon-MM agent for the BARs. The address is the function's number and then the byte in its window.
    input  logic [20:0] bar_address_i,
    input  logic        bar_read_i,
    input  logic        bar_write_i,
    input  logic [63:0] bar_writedata_i,
    input  logic [ 7:0] bar_byteenable_i,
    output logic        bar_waitrequest_o,
    output logic [63:0] bar_readdata_o,
    output logic        bar_readdatavalid_o,

    // Avalon-MM host for DMA.
    output logic [ 63:0] host_address_o,
    output logic         host_read_o,
    output logic         host_write_o,
    output logic [  3:0] host_burstcount_o,
    output logic [511:0] host_writedata_o,
    output logic [ 63:0] host_byteenable_o,
    input  logic         host_waitrequest_i,
    input  logic [511:0] host_readdata_i,
    input  logic         host_readdatavalid_i,
    input  logic [  1:0] host_response_i,

    output logic       interrupt_valid_o,
    input  logic       interrupt_ready_i,
    output logic [8:0] interrupt_function_o,

    // Avalon-MM host for the card's memory.
    output logic [PhysicalBits-1:0] memory_address_o,
    output logic                    memory_read_o,
    output logic                    memory_write_o,
    output logic [             3:0] memory_burstcount_o,
    output logic [           511:0] memory_writedata_o,
    output logic [            63:0] memory_byteenable_o,
    input  logic                    memory_waitrequest_i,
    input  logic [           511:0] memory_readdata_i,
    input  logic                    memory_readdatavalid_i,
    input  logic                    memory_writeresponsevalid_i,
    input  logic [             1:0] memory_response_i
);
  // The ports' clients. The memory has only the first two.
  localparam int Reads = 0, Writes = 1, Descriptors = 2, Entries = 3, Completions = 4;

  if (PageBits < card_pkg::PieceBits || PageBits >= VirtualBits || PageBits >= PhysicalBits) begin : g_page_size
    $error("PageBits must be at least 12, and less than VirtualBits and PhysicalBits");
  end
  if (VirtualBits > card_pkg::AddressBits || VirtualBits - PageBits > card_pkg::MMU_PAGE_BITS ||
      PhysicalBits - PageBits > card_pkg::MMU_FRAME_BITS) begin : g_page_count
    $error("VirtualBits must be at most 40, and a space or the memory at most 2^20 pages");
  end
  if (card_pkg::BufferLines << card_pkg::LineBits < card_pkg::HOST_PAGE_BYTES) begin : g_buffer_size
    $error("BufferLines must hold a piece, which is 64 lines");
  end

  logic set_entry, doorbell, arm, start, fence_wanted, fence_under_way, fence_sent, fence_retired;
  logic [63:0] word, ring, completions, host_table;
  logic [card_pkg::FUNCTIONS-1:0] running;
  card_pkg::function_t addressed;
  card_pkg::space_t space;
  card_pkg::order_t order;
  card_pkg::host_pages_t host_pages;

  logic command_valid, command_ready, freed_valid, freed_ready, drained;
  card_pkg::function_t command_owner, freed_owner;
  card_pkg::slot_t command_slot, freed_slot;
  card_pkg::command_t command;

  logic cut_valid, cut_ready, read_entry, piece_valid, piece_ready, job_valid, written, retired;
  logic [63:0] entry_address;
  card_pkg::piece_t cut, piece;
  card_pkg::job_t job;
  card_pkg::outcome_t outcome;
  card_pkg::burst_t bursts;

  logic host_read_valid, host_read_ready, host_take, host_line_error, host_error;
  logic memory_read_valid, memory_read_ready, memory_take, memory_line_error, memory_error;
  logic [511:0] host_line, host_response, memory_line, memory_response, data;
  card_pkg::level_t host_level, memory_level;

  logic [4:0] host_valid, host_ready, host_answers;
  logic [1:0] memory_valid, memory_ready, memory_answers;
  logic [2:0] host_client;
  logic [63:0] memory_address, byteenable, completion, completion_byteenable;
  card_pkg::request_t read_request, write_request, descriptor_request, entry_request, completion_request;
  logic [3:0] stages_idle;
  logic completing, unused_memory_client, unused;

  assign idle_o = stages_idle == '1 && !bar_waitrequest_o && !fence_wanted;

  assign completing = 32'(host_client) == Completions;
  assign host_writedata_o = completing ? {8{completion}} : data;
  assign host_byteenable_o = host_read_o ? '1 : completing ? completion_byteenable : byteenable;
  assign memory_address_o = memory_address[PhysicalBits-1:0];
  assign memory_writedata_o = data;
  assign memory_byteenable_o = memory_read_o ? '1 : byteenable;
  assign unused = ^{memory_address, host_answers[Writes], host_answers[Completions], memory_answers[Writes]};

  card_registers #(.PageBits(PageBits), .VirtualBits(VirtualBits), .PhysicalBits(PhysicalBits)) registers (
      .clk_i, .rst_ni,
      .bar_address_i, .bar_read_i, .bar_write_i, .bar_writedata_i, .bar_byteenable_i,
      .bar_waitrequest_o, .bar_readdata_o, .bar_readdatavalid_o,
      .set_entry_o(set_entry), .doorbell_o(doorbell), .arm_o(arm), .start_o(start),
      .function_o(addressed), .word_o(word), .space_o(space), .order_o(order), .ring_o(ring),
      .completions_o(completions), .host_table_o(host_table), .host_pages_o(host_pages), .running_o(running),
      .fence_wanted_o(fence_wanted), .fence_under_way_o(fence_under_way),
      .fence_sent_i(fence_sent), .fence_retired_i(fence_retired)
  );

  card_fetcher #(.VirtualBits(VirtualBits)) fetcher (
      .clk_i, .rst_ni,
      .start_i(start), .doorbell_i(doorbell), .function_i(addressed), .tail_i(word[31:0]), .ring_i(ring),
      .order_i(order), .running_i(running), .pause_i(fence_wanted), .drained_o(drained), .idle_o(stages_idle[0]),
      .request_valid_o(host_valid[Descriptors]), .request_ready_i(host_ready[Descriptors]),
      .request_o(descriptor_request),
      .response_valid_i(host_answers[Descriptors]), .response_error_i(host_error), .response_i(host_response),
      .command_valid_o(command_valid), .command_ready_i(command_ready), .command_owner_o(command_owner),
      .command_slot_o(command_slot), .command_o(command),
      .freed_valid_i(freed_valid), .freed_ready_o(freed_ready), .freed_owner_i(freed_owner), .freed_slot_i(freed_slot)
  );

  card_cutter #(.PageBits(PageBits), .VirtualBits(VirtualBits), .PhysicalBits(PhysicalBits)) cutter (
      .clk_i, .rst_ni,
      .set_entry_i(set_entry), .word_i(word), .start_i(start), .function_i(addressed), .space_i(space),
      .host_table_i(host_table), .host_pages_i(host_pages), .running_i(running),
      .fence_i(fence_wanted && drained && !fence_under_way), .fence_sent_o(fence_sent), .idle_o(stages_idle[1]),
      .command_valid_i(command_valid), .command_ready_o(command_ready), .command_owner_i(command_owner),
      .command_slot_i(command_slot), .command_i(command),
      .freed_valid_o(freed_valid), .freed_ready_i(freed_ready), .freed_owner_o(freed_owner), .freed_slot_o(freed_slot),
      .piece_valid_o(cut_valid), .piece_ready_i(cut_ready), .piece_o(cut),
      .read_entry_o(read_entry), .entry_address_o(entry_address)
  );

  card_host_mmu host_mmu (
      .clk_i, .rst_ni,
      .valid_i(cut_valid), .ready_o(cut_ready), .piece_i(cut),
      .read_entry_i(read_entry), .entry_address_i(entry_address),
      .request_valid_o(host_valid[Entries]), .request_ready_i(host_ready[Entries]), .request_o(entry_request),
      .response_valid_i(host_answers[Entries]), .response_error_i(host_error), .response_i(host_response),
      .valid_o(piece_valid), .ready_i(piece_ready), .piece_o(piece), .idle_o(stages_idle[2])
  );

  card_reader reader (
      .clk_i, .rst_ni,
      .valid_i(piece_valid), .ready_o(piece_ready), .piece_i(piece),
      .host_valid_o(host_read_valid), .host_ready_i(host_read_ready),
      .memory_valid_o(memory_read_valid), .memory_ready_i(memory_read_ready), .request_o(read_request),
      .job_valid_o(job_valid), .job_o(job), .retired_i(retired), .idle_o(stages_idle[3])
  );

  card_line_buffer host_lines (
      .clk_i, .rst_ni,
      .read_valid_i(host_read_valid), .read_ready_o(host_read_ready), .read_lines_i(read_request.lines),
      .request_valid_o(host_valid[Reads]), .request_ready_i(host_ready[Reads]),
      .response_valid_i(host_answers[Reads]), .response_error_i(host_error), .response_i(host_response),
      .level_o(host_level), .take_i(host_take), .line_o(host_line), .error_o(host_line_error)
  );

  card_line_buffer memory_lines (
      .clk_i, .rst_ni,
      .read_valid_i(memory_read_valid), .read_ready_o(memory_read_ready), .read_lines_i(read_request.lines),
      .request_valid_o(memory_valid[Reads]), .request_ready_i(memory_ready[Reads]),
      .response_valid_i(memory_answers[Reads]), .response_error_i(memory_error), .response_i(memory_response),
      .level_o(memory_level), .take_i(memory_take), .line_o(memory_line), .error_o(memory_line_error)
  );

  card_writer writer (
      .clk_i, .rst_ni,
      .job_valid_i(job_valid), .job_i(job),
      .host_level_i(host_level), .host_take_o(host_take), .host_line_i(host_line), .host_error_i(host_line_error),
      .memory_level_i(memory_level), .memory_take_o(memory_take), .memory_line_i(memory_line),
      .memory_error_i(memory_line_error),
      .host_valid_o(host_valid[Writes]), .host_ready_i(host_ready[Writes]),
      .memory_valid_o(memory_valid[Writes]), .memory_ready_i(memory_ready[Writes]),
      .request_o(write_request), .data_o(data), .byteenable_o(byteenable),
      .written_o(written), .outcome_o(outcome), .bursts_o(bursts)
  );

  card_retirer retirer (
      .clk_i, .rst_ni,
      .start_i(start), .arm_i(arm), .function_i(addressed), .awaited_i(word[31:0]),
      .completions_i(completions), .order_i(order),
      .written_i(written), .outcome_i(outcome), .bursts_i(bursts),
      .durable_i(memory_writeresponsevalid_i), .durable_error_i(memory_response_i != '0),
      .request_valid_o(host_valid[Completions]), .request_ready_i(host_ready[Completions]),
      .request_o(completion_request), .completion_o(completion), .byteenable_o(completion_byteenable),
      .interrupt_valid_o, .interrupt_ready_i, .interrupt_function_o,
      .retired_o(retired), .fence_retired_o(fence_retired)
  );

  card_port #(.Clients(5), .PendingReads(128)) host_port (
      .clk_i, .rst_ni,
      .valid_i(host_valid), .ready_o(host_ready), .client_o(host_client),
      .request_i({completion_request, entry_request, descriptor_request, write_request, read_request}),
      .response_valid_o(host_answers), .response_error_o(host_error), .response_o(host_response),
      .address_o(host_address_o), .read_o(host_read_o), .write_o(host_write_o), .burstcount_o(host_burstcount_o),
      .waitrequest_i(host_waitrequest_i), .readdatavalid_i(host_readdatavalid_i), .readdata_i(host_readdata_i),
      .response_i(host_response_i)
  );

  card_port #(.Clients(2), .PendingReads(64)) memory_port (
      .clk_i, .rst_ni,
      .valid_i(memory_valid), .ready_o(memory_ready), .client_o(unused_memory_client),
      .request_i({write_request, read_request}),
      .response_valid_o(memory_answers), .response_error_o(memory_error), .response_o(memory_response),
      .address_o(memory_address), .read_o(memory_read_o), .write_o(memory_write_o),
      .burstcount_o(memory_burstcount_o), .waitrequest_i(memory_waitrequest_i),
      .readdatavalid_i(memory_readdatavalid_i), .readdata_i(memory_readdata_i), .response_i(memory_response_i)
  );
endmodule
