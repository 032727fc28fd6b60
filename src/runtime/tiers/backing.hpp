// The tiers between a device's memory and a weight's own file.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/support/files.hpp"
#include "bitlathe/weight.hpp"
#include "runtime/engine.hpp"

namespace bitlathe::tiers {

// Bytes of a device, kept somewhere else. At `Tier::source` nothing is kept.
struct Copy {
  struct Run {
    Buffer start;
    std::int64_t size;
  };

  Tier tier = Tier::source;
  std::int64_t size = 0;  // as kept
  std::vector<Run> pinned = {};
  std::vector<std::string> frames = {};  // zstd's, one for each chunk
  std::int64_t position = 0;             // in the disk's file
};

// Threads may restore at any time, and must take turns at the rest.
class Backing {
 public:
  Backing(Engine& engine, std::int64_t host_limit, std::int64_t disk_limit, std::function<std::string()> disk_folder);

  // In the fastest tier with room. RAM is compressed only if it `is_scarce` and that saves a quarter.
  Copy keep(const void* bytes, std::int64_t size, bool is_scarce);
  void drop(Copy& copy);  // the room of a pinned one is not used again, as others may share its piece

  // From pinned memory it is only queued.
  void restore(const Copy& copy, void* to, std::int64_t size, Stream stream) const;

 private:
  void read_chunks(const void* bytes, std::int64_t size, const std::function<bool(const std::string&)>& take);
  Copy pinned(const void* bytes, std::int64_t size);
  Copy compressed(const void* bytes, std::int64_t size);
  Copy on_disk(const void* bytes, std::int64_t size);

  Engine* engine_;
  std::int64_t host_room_;
  Copy::Run unused_ = {};  // of the latest piece of pinned memory
  std::int64_t disk_limit_;
  std::function<std::string()> disk_folder_;
  Descriptor file_;  // it has no name, so nothing else can change it and nothing is left behind
  std::int64_t file_size_ = 0;
};

}  // namespace bitlathe::tiers
