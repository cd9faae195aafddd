// Verilator's runtime as one unit, in which a failed assertion throws instead of ending the process.
#define VL_USER_STOP

#include <stdexcept>
#include <string>

#include "verilated.cpp"
#include "verilated_threads.cpp"
#if VM_TRACE
#include "verilated_vcd_c.cpp"
#endif

void vl_stop(const char* file, int line, const char*) {
  throw std::logic_error("an assertion failed at " + std::string(file) + ":" + std::to_string(line));
}
