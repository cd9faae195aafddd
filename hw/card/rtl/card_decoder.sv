// Checks a descriptor, so that no later stage meets an address that wraps.
module card_decoder #(
    parameter int VirtualBits = 40
) (
    input  logic [255:0]       descriptor_i,
    input  logic               bad_doorbell_i,
    input  logic               bus_error_i,
    output card_pkg::command_t command_o
);
  localparam int AddressBits = card_pkg::AddressBits;

  logic [63:0] destination, source, length;
  logic from_host, to_host, fill, known, in_range, unused_cookie;
  int opcode;

  function automatic logic fits(input logic [63:0] start, input logic [63:0] bytes, input logic on_host);
    logic [AddressBits+1:0] stop;
    stop = (AddressBits + 2)'(start[AddressBits-1:0]) + (AddressBits + 2)'(bytes[AddressBits:0]);
    fits = start[63:AddressBits] == '0 && bytes[63:AddressBits+1] == '0 &&
        stop <= (AddressBits + 2)'(1) << (on_host ? AddressBits : VirtualBits);
  endfunction

  assign opcode = 32'(descriptor_i[card_pkg::DESCRIPTOR_OPCODE_LOW+:card_pkg::DESCRIPTOR_OPCODE_BITS]);
  assign destination = descriptor_i[card_pkg::DESCRIPTOR_DESTINATION_LOW+:card_pkg::DESCRIPTOR_DESTINATION_BITS];
  assign source = descriptor_i[card_pkg::DESCRIPTOR_SOURCE_LOW+:card_pkg::DESCRIPTOR_SOURCE_BITS];
  assign length = descriptor_i[card_pkg::DESCRIPTOR_LENGTH_LOW+:card_pkg::DESCRIPTOR_LENGTH_BITS];
  assign unused_cookie = ^descriptor_i[card_pkg::DESCRIPTOR_COOKIE_LOW+:card_pkg::DESCRIPTOR_COOKIE_BITS];

  assign from_host = opcode == card_pkg::OP_TO_CARD;
  assign to_host = opcode == card_pkg::OP_FROM_CARD;
  assign fill = opcode == card_pkg::OP_FILL;
  assign known = (from_host || to_host || fill || opcode == card_pkg::OP_MOVE) &&
      descriptor_i[card_pkg::DESCRIPTOR_RESERVED_LOW+:card_pkg::DESCRIPTOR_RESERVED_BITS] == '0;
  assign in_range = length != '0 && fits(destination, length, to_host) && (fill || fits(source, length, from_host));

  always_comb begin
    command_o.route = {from_host, to_host, fill};
    // After these two the descriptor's own flag is unknown, and its process may be asleep.
    command_o.interrupts = bad_doorbell_i || bus_error_i ||
        descriptor_i[card_pkg::DESCRIPTOR_INTERRUPT_LOW+:card_pkg::DESCRIPTOR_INTERRUPT_BITS] != '0;
    command_o.destination = destination[AddressBits-1:0];
    command_o.source = source;
    command_o.length = length[AddressBits:0];
    if (bad_doorbell_i) command_o.status = card_pkg::BadDoorbell;
    else if (bus_error_i) command_o.status = card_pkg::BusError;
    else if (!known) command_o.status = card_pkg::BadDescriptor;
    else if (!in_range) command_o.status = card_pkg::BadRange;
    else command_o.status = card_pkg::Ok;
  end
endmodule
