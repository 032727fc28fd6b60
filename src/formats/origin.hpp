#pragma once

#include <mutex>

#include "formats/checkpoint.hpp"
#include "formats/remote.hpp"

namespace bitlathe::formats {

std::string digest_of(const Entry& entry);  // while it has its bytes

// Gives a checkpoint's entries their bytes one at a time. It puts blank memory where the files were mapped, and reads
// into that. So a file may be remote, and one that is cut short gives an error and no signal.
class Origin {
 public:
  Origin(std::vector<MappedFile> files, std::shared_ptr<const Mirror> mirror);

  // Each calls `use` while the entry has its bytes. The second first checks that they are as they were.
  void visit(const Entry& entry, const std::function<void()>& use);
  void revisit(std::string_view name, const Entry& entry, const std::string& digest, const std::function<void()>& use);

 private:
  struct File {
    MappedFile mapped;
    std::shared_ptr<const int> descriptor;  // unless it is remote
  };

  void fill(std::span<const std::byte> part) const;

  std::vector<File> files_;
  std::shared_ptr<const Mirror> mirror_;
  std::mutex mutex_;  // neighbours share pages
};

// For an entry that is read only once. Without an origin its file is still mapped.
void visit_once(Origin* origin, const Entry& entry, const std::function<void()>& use);

}  // namespace bitlathe::formats
