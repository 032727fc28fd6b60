#include "base/support/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>
#include <system_error>

#include "base/support/cancellation.hpp"
#include "base/support/error.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t longest_transfer = 16 << 20;  // between two checks for cancellation

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

Error failure(std::string_view action, const std::filesystem::path& path) { return file_error(action, path, errno); }

bool write_all(const File& file, std::string_view bytes) {
  return file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() && std::fflush(file.get()) == 0;
}

std::string name_of(const Descriptor& file) { return text("/proc/self/fd/{}", file.get()); }

template <typename Transfer, typename Bytes>
bool transfer_all(const Transfer& transfer, int descriptor, std::int64_t position, Bytes bytes) {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    check_cancelled();
    const ssize_t count =
        transfer(descriptor, &bytes[done], std::min(std::ssize(bytes) - done, longest_transfer), position + done);
    if (count == 0) errno = EIO;
    if (count <= 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

bool read_at(int descriptor, std::int64_t position, std::span<std::byte> bytes) {
  return transfer_all(pread, descriptor, position, bytes);
}

bool write_at(int descriptor, std::int64_t position, std::string_view bytes) {
  return transfer_all(pwrite, descriptor, position, bytes);
}

Error file_error(std::string_view action, const std::filesystem::path& path, int code) {
  return system_error("cannot {} '{}': {}", action, path.string(), std::generic_category().message(code));
}

std::string read_file(const std::filesystem::path& path, std::size_t limit,
                      const std::function<void(std::string_view)>& check_start) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) throw failure("read", path);
  FilesRead::note(path);
  std::string bytes;
  std::array<char, 1 << 16> chunk{};
  while (std::feof(file.get()) == 0) {
    check_cancelled();
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()) != 0) throw failure("read", path);
    if (check_start && bytes.size() <= chunk.size()) check_start(bytes);
    if (bytes.size() > limit) throw value_error("'{}' is longer than the limit of {} bytes", path.string(), limit);
  }
  return bytes;
}

bool is_there(const std::filesystem::path& path) {
  std::error_code missing;
  return exists(symlink_status(path, missing));
}

bool is_stream(const std::filesystem::path& path) {
  constexpr int most_links = 40;  // as Linux has it
  std::error_code missing;
  std::filesystem::path link = path;
  for (int step = 0; step < most_links && is_symlink(link, missing); ++step) {
    const std::filesystem::path folder = canonical(absolute(link).parent_path(), missing);
    if (folder.native().starts_with("/proc/")) return true;
    link = folder / read_symlink(link, missing);
  }
  return is_other(path, missing);
}

void check_not_source(const std::filesystem::path& output, const std::filesystem::path& source) {
  if (std::error_code missing; equivalent(output, source, missing))
    throw value_error("writing '{}' would replace the source '{}'; choose another place", output.string(),
                      source.string());
}

namespace {
std::atomic<FilesRead*> listener = nullptr;
}  // namespace

FilesRead::FilesRead() { listener = this; }
FilesRead::~FilesRead() { listener = nullptr; }

void FilesRead::note(const std::filesystem::path& path) {
  if (FilesRead* active = listener) {
    const std::scoped_lock lock(active->mutex_);
    active->paths_.push_back(path);
  }
}

std::vector<std::filesystem::path> FilesRead::paths() const {
  const std::scoped_lock lock(mutex_);
  return paths_;
}

void write_file_atomically(const std::filesystem::path& path, std::string_view bytes, int mode) {
  if (is_stream(path)) {
    if (!write_all(File(std::fopen(path.c_str(), "abe")), bytes)) throw failure("write", path);
    return;
  }
  DraftFile file(path, mode);
  file.write(0, bytes);
  file.commit();
}

DraftFile::DraftFile(const std::filesystem::path& path, int mode) : path_(path) {
  if (path.empty()) throw file_error("write", path, ENOENT);
  std::error_code missing;
  const std::filesystem::file_status old = status(path, missing);
  if (is_directory(old) || is_stream(path))
    throw system_error("cannot write '{}': it is not a regular file", path.string());
  const std::filesystem::path folder = absolute(path).parent_path();
  draft_ = folder / text("bitlathe-{}-{:x}.tmp", getpid(), std::random_device()());
  descriptor_ = Descriptor(open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode));
  is_named_ = !descriptor_ || access(name_of(descriptor_).c_str(), F_OK) != 0;
  if (is_named_) descriptor_ = Descriptor(open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!descriptor_) throw failure("write", path);
  if (exists(old)) fchmod(descriptor_.get(), static_cast<mode_t>(old.permissions()));
}

DraftFile::~DraftFile() {
  if (is_named_) std::remove(draft_.c_str());
}

// The disk starts on each piece at once, so that `commit` has little to wait for.
void DraftFile::write(std::int64_t position, std::string_view bytes) {
  if (!write_at(descriptor_.get(), position, bytes)) throw failure("write", path_);
  sync_file_range(descriptor_.get(), position, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
}

void DraftFile::commit() {
  const int file = descriptor_.get();
  for (std::int64_t start = 0, size = lseek(file, 0, SEEK_END); start < size; start += longest_transfer) {
    if (sync_file_range(file, start, longest_transfer, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 && errno != ENOSYS)
      throw failure("write", path_);
    check_cancelled();
  }
  if (fsync(file) != 0) throw failure("write", path_);
  if (!is_named_ && linkat(AT_FDCWD, name_of(descriptor_).c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) != 0)
    throw failure("write", path_);
  is_named_ = true;
  if (std::rename(draft_.c_str(), path_.c_str()) != 0) throw failure("write", path_);
  is_named_ = false;
}

void create_private_folder(const std::filesystem::path& path) {
  if (std::error_code missing; is_directory(path, missing)) return;
  if (path.has_relative_path() && path.has_parent_path()) create_private_folder(path.parent_path());
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) throw failure("create", path);
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "bitlathe-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw failure("create", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace bitlathe
