#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/array.hpp"
#include "bitlathe/error.hpp"

namespace bitlathe::checkpoints {

// A value in someone's JSON, or the absence of one. Errors name its file and its place. Null counts as absent.
class Settings {
 public:
  Settings() = default;
  Settings(nlohmann::json root, std::string origin);
  static Settings parse(std::string_view json, std::string origin);
  static Settings read(const std::filesystem::path& path);
  static Settings read_if_there(const std::filesystem::path& path);
  static void check_size(std::uint64_t size, std::string_view origin);  // of a text, before it is read

  explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] Settings operator[](std::string_view key) const;
  [[nodiscard]] Settings otherwise(const Settings& other) const { return *this ? *this : other; }
  [[nodiscard]] std::vector<Settings> items() const;  // of an object or a list
  [[nodiscard]] const std::string& key() const { return key_; }

  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] std::int64_t integer(std::int64_t if_absent) const { return *this ? integer() : if_absent; }
  [[nodiscard]] Shape integers() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool flag(bool if_absent) const;
  [[nodiscard]] bool is_string() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] std::string string() const;
  [[nodiscard]] std::string word(std::string_view if_absent = "") const;  // in lower case, without blanks around it

  // The word, which must be one of these.
  std::string one_of(std::initializer_list<std::string_view> supported, std::string_view if_absent = "") const;

  [[nodiscard]] const nlohmann::json& json() const;
  [[nodiscard]] std::string text_form() const;
  [[nodiscard]] Settings with_value(nlohmann::json value) const;  // in the same place

  // "bits in 'config.json' is 5", and that with ", but " and the reason.
  [[nodiscard]] std::string description() const;
  [[nodiscard]] Error refusal(std::string_view reason) const;

 private:
  [[nodiscard]] Settings child(const nlohmann::json* value, std::string key) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string origin_;
  std::string place_;
  std::string key_;
};

}  // namespace bitlathe::checkpoints
