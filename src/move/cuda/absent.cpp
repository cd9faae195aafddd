// Stands in for this folder in a build that found no CUDA headers.
#include "move/device/driver.hpp"

namespace memferry::device {

Driver& cuda_driver() {
  throw Error(ErrorKind::unavailable,
              "this build of memferry lacks CUDA; build it with `pip install .`, or with CUDA_HOME set");
}

}  // namespace memferry::device
