// A checkpoint that is somewhere else, and is read in ranges.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace bitlathe::checkpoints {

struct RemoteFile {
  std::int64_t size;
  std::string version;  // such as an ETag; empty if the server gives none
  bool operator==(const RemoteFile&) const = default;
};

// The files of one folder. Each function throws a system error for a failure that may pass.
struct Remote {
  std::string url;
  std::function<std::optional<RemoteFile>(const std::string& name)> find;
  std::function<std::string(const std::string& name, std::int64_t start, std::int64_t size)> read;
};

// A local folder with a remote one's settings, and sparse files that hold only the headers of its other files.
class Mirror {
 public:
  // Of the file `name` there, or if that is empty of the model.
  Mirror(Remote remote, const std::string& name, std::filesystem::path folder);

  bool add(const std::string& name);  // if the remote has that file

  // Retries what fails or comes back short.
  void read(const std::filesystem::path& local, std::int64_t start, std::span<std::byte> to);

  // At the end of the load.
  void check_unchanged();

  // With the remote's name for the folder's.
  [[nodiscard]] std::string translated(std::string message) const;

 private:
  struct Sample {
    std::string name;
    std::int64_t start;
    std::int64_t size;
    std::string digest;
  };

  [[nodiscard]] std::string fetch(const std::string& name, std::int64_t start, std::int64_t size) const;
  [[nodiscard]] std::optional<RemoteFile> find(const std::string& name) const;
  [[nodiscard]] std::string head_of(const std::string& name, std::int64_t size);
  void add_shard(const std::string& name);

  Remote remote_;
  std::filesystem::path folder_;
  std::map<std::string, RemoteFile> files_;
  std::mutex samples_mutex_;
  std::vector<Sample> samples_;
  bool is_loading_ = true;
};

}  // namespace bitlathe::checkpoints
