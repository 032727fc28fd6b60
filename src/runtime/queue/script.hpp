#pragma once

#include "runtime/engine.hpp"
#include "runtime/queue/dispatch.hpp"

namespace bitlathe::queue {

// Neighbouring dispatches that start as one. Other work can get in between two slices.
struct Slice {
  std::string name;
  double seconds = 0;
  bool may_pause = false;  // between a CPU kernel's tiles
  bool is_graph = false;   // so starting it takes no time
  std::function<void(Stream)> run = {};
};

// Dispatches at their final addresses, ready to start. On CUDA a slice is a graph.
struct Script {
  Script(Engine& engine, std::vector<Dispatch> dispatches);

  Footprint footprint;
  std::vector<Slice> slices;
  double seconds = 0;
};

}  // namespace bitlathe::queue
