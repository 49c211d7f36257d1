import pyarrow.parquet as pq
import simplejpeg


def read_shard(path):
    """Yield a shard's rows, with `image` decoded to (height, width, 3) uint8 RGB."""
    with path.open("rb") as file:
        for row in pq.read_table(file, page_checksum_verification=True).to_pylist():
            yield row | {"image": simplejpeg.decode_jpeg(row["image"])}
