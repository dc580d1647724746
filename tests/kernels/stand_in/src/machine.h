// Runs a kernel's threads.
#ifndef STAND_IN_MACHINE_H_
#define STAND_IN_MACHINE_H_

#include <array>
#include <functional>
#include <optional>

#include "ptx.h"

namespace ptx {

// Global memory that the running kernel may touch.
struct Region {
  Bits from = 0, to = 0;
  bool is_on_host = false;
};

struct Launch {
  const Function* kernel;
  std::array<unsigned, 3> grid, block;
  unsigned dynamic_shared_bytes;
  std::vector<char> parameters;
};

struct Options {
  bool is_reversed;     // Blocks, warps and lanes run from the last to the first.
  bool counts_sectors;  // It slows the run.
  std::function<std::optional<Region>(Bits address)> find_region;
};

struct Totals {
  uint64_t instructions = 0, busiest_thread = 0;
  uint64_t host_bytes_read = 0, host_bytes_written = 0;
  // The 32-byte sectors that each access of a warp to global memory touches, and the bytes it uses.
  uint64_t sectors_read = 0, bytes_read = 0, sectors_written = 0, bytes_written = 0;
};

// Throws for an illegal access, a wrong mask, a deadlock, or an instruction that is not
// implemented.
Totals Run(const Launch& launch, const Options& options);

}  // namespace ptx

#endif  // STAND_IN_MACHINE_H_
