// A row's images, in any of the usual spellings. They are taken out of the row before it is read as text, and then put
// into its conversations. Each function throws BadRow.
#pragma once

#include <string>
#include <vector>

#include "rows/conversation.h"

namespace shardfit {

constexpr std::string_view kImageTag = "<image>";  // As people write it.

// Whether it has a field or a part for images, or a tag for one. The field need not be one that is read.
bool mentions_images(const Json& row, const DataSource& source);

class RowImages {
 public:
  RowImages() = default;  // Of a row that is read as it is.

  // Leaves only text in `row`. `file` holds the row.
  RowImages(Json& row, const DataSource& source, const DataSettings& settings, const Path& file);

  // Fills in conversation.images, and marks their places. The rejected one of a pair may have a list of its own.
  void place(Conversation& conversation, bool is_rejected = false) const;

  const std::vector<std::string>& listed() const { return listed_; }  // The sources in the row's field for them.
  std::vector<std::string> files() const;  // Of all its images, but for those that it holds or that are on the web.

 private:
  std::vector<std::string> sources_in(const Json& cell) const;
  std::string mark_for(std::string source);
  void take_parts(Json& value);
  void take_own_list(Json& message);
  void take_paths(std::string& text);
  bool accept_without_images(Conversation& conversation, int64_t tags) const;

  bool is_active_ = false;
  bool needs_list_ = false;    // The row has a field or a part for images, so a tag is never text.
  bool is_optional_ = false;   // Its columns leave the images out, so they count only where a tag points to them.
  bool adds_tags_ = false;     // For images that have none.
  bool stays_inside_ = false;  // See locate_image().
  std::string content_key_;
  std::string unread_field_;  // Seems to hold an image, under a name that is not read.
  std::vector<Path> folders_;
  std::vector<std::string> listed_;
  std::vector<std::string> rejected_;
  std::vector<std::string> in_parts_;  // The text has each one's number.
};

// Marks the tags in `text`, and puts marks before it for those of `images` that have none. Throws BadRow if there are
// more tags.
void mark_images(std::string& text, int64_t images);

}  // namespace shardfit
