#include "report/canvas.h"

#include <zlib.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace shardfit {
namespace {

std::string big_endian(std::uint32_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

std::string chunk(const char* type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body +
         big_endian(crc32(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

}  // namespace

Canvas::Canvas(int width, int height, Color background) : width_(width), height_(height) {
  rows_.reserve((1 + 3 * width) * height);
  for (int y = 0; y < height; ++y) {
    rows_.push_back(0);
    for (int x = 0; x < width; ++x) rows_.insert(rows_.end(), background.begin(), background.end());
  }
}

void Canvas::line(std::span<const Position> positions, double width, Color color) {
  if (positions.size() == 1) segment(positions[0], positions[0], width / 2, color);
  for (std::size_t i = 1; i < positions.size(); ++i) segment(positions[i - 1], positions[i], width / 2, color);
}

void Canvas::segment(Position from, Position to, double radius, Color color) {
  const double dx = to.x - from.x;
  const double dy = to.y - from.y;
  const double squared_length = dx * dx + dy * dy;
  if (!std::isfinite(squared_length)) return;
  const auto pixels = [radius](double a, double b, double limit) {
    return std::pair<int, int>(std::clamp(std::min(a, b) - radius - 1, 0.0, limit),
                               std::clamp(std::max(a, b) + radius + 2, 0.0, limit));
  };
  const auto [left, right] = pixels(from.x, to.x, width_);
  const auto [top, bottom] = pixels(from.y, to.y, height_);
  for (int y = top; y < bottom; ++y) {
    for (int x = left; x < right; ++x) {
      const double px = x + 0.5 - from.x;
      const double py = y + 0.5 - from.y;
      const double along = squared_length > 0 ? std::clamp((px * dx + py * dy) / squared_length, 0.0, 1.0) : 0;
      const double ox = px - along * dx;
      const double oy = py - along * dy;
      const double cover = std::min(radius + 0.5 - std::sqrt(ox * ox + oy * oy), 1.0);
      if (cover <= 0) continue;
      std::uint8_t* pixel = &rows_[y * (1 + 3 * width_) + 1 + 3 * x];
      for (int c = 0; c < 3; ++c) pixel[c] = std::lround(pixel[c] + cover * (color[c] - pixel[c]));
    }
  }
}

void Canvas::text(std::string_view text, Position at, double size, Color color, Align align) {
  Lettering lettering = letter(text);
  const double shift = align == Align::kLeft ? 0 : lettering.width / (align == Align::kCentre ? 2 : 1);
  for (std::vector<Position>& stroke : lettering.strokes) {
    for (Position& position : stroke) position = {at.x + size * (position.x - shift), at.y - size * position.y};
    line(stroke, size / 9, color);
  }
}

std::string Canvas::png() const {
  std::string packed(compressBound(rows_.size()), '\0');
  uLongf size = packed.size();
  if (compress2(reinterpret_cast<Bytef*>(packed.data()), &size, rows_.data(), rows_.size(), 3) != Z_OK) {
    throw RunError("there is not enough memory to compress a plot.");
  }
  packed.resize(size);
  const std::string rgb_of_8_bits{8, 2, 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" + chunk("IHDR", big_endian(width_) + big_endian(height_) + rgb_of_8_bits) +
         chunk("IDAT", packed) + chunk("IEND", "");
}

}  // namespace shardfit
