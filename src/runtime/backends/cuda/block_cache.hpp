// Workspace in a stream's order, for graphs, and for a card without memory pools, such as a time-sliced vGPU.
#pragma once

#include <list>
#include <mutex>

#include "runtime/engine.hpp"

namespace bitlathe::cuda {

// A block's next user waits for its last on the device. One that a graph has captured is that graph's for as long as it
// lives. Like its device, the cache is never destroyed.
class BlockCache {
 public:
  BlockCache(Engine& device, std::int64_t kept) : device_(&device), kept_(kept) {}

  // The card's context must be current.
  Buffer take(std::int64_t size, Stream stream);
  void trim();  // frees the blocks of graphs that are gone, and idle ones beyond `kept`

 private:
  struct Block {
    BlockCache* cache;
    Buffer memory;
    std::int64_t size;
    unsigned long long capture;  // its number, or 0
    bool is_taken = true;
    bool is_orphan = false;  // its graph is gone, and all its uses with it
    Mark last_use = {};
  };

  Engine* device_;
  std::int64_t kept_;  // bytes that it holds on to when idle
  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace bitlathe::cuda
