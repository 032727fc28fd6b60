// Memory for a model's results on the host. The system would clear fresh pages at each run, which takes longer than a
// kernel does to fill them.
#pragma once

#include <map>

#include "runtime/device.hpp"

namespace bitlathe::graph {

class ResultPool {
 public:
  Array take(DType dtype, const Shape& shape);

  // Lets go of what the last few runs have not taken.
  void start_run();

 private:
  struct Block {
    Buffer memory;
    std::int64_t run;  // that took it last
  };

  std::multimap<std::int64_t, Block> blocks_;  // by their sizes
  std::int64_t run_ = 0;
};

}  // namespace bitlathe::graph
