#include "move/packed/kernels.hpp"

#include "memferry/codec/842.hpp"

namespace memferry::packed {
namespace text {
#include "kernel_texts.inc"

static const std::string& with_shared_parts(const char* kernel) {
  return *new std::string(std::string(dialect) + tasks + format + kernel);
}
}  // namespace text

const std::string& decoder_source() {
  static const std::string& source = text::with_shared_parts(text::decode);
  return source;
}

const std::string& encoder_source() {
  static const std::string& source = text::with_shared_parts(text::encode);
  return source;
}

std::string_view describe_verdict(u32 verdict) noexcept {
  switch (verdict) {
    case BAD_TEMPLATE:
      return describe(Fault842::bad_template);
    case BAD_INDEX:
      return describe(Fault842::bad_index);
    case NO_END:
      return describe(Fault842::truncated);
    case BAD_CRC:
      return describe(Fault842::bad_crc);
    case TOO_LONG:
      return "it holds more bytes than it should";
    case TOO_SHORT:
      return "it holds fewer bytes than it should";
    default:
      return "the device gave no verdict on it";
  }
}

}  // namespace memferry::packed
