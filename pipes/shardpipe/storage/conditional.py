"""Range requests that also tell whether the object is still the version that was found.

fsspec's `cat_file` takes no condition and hides the reply's headers, so these ask its clients.
Each gives the bytes, and what the reply says of the object, under the names of a listing.
"""

from __future__ import annotations

import re
from typing import Any

Reply = tuple[bytes, dict[str, Any]]


def is_etag(version: str) -> bool:
    """Whether If-Match can take it. A weak tag never matches, and a date is no tag."""
    return re.fullmatch(r'"[^"]+"|[\w-]+', version) is not None


def size_in(content_range: str | None) -> int | None:
    total = (content_range or "").rpartition("/")[2]
    return int(total) if total.isdecimal() else None


async def read_http(system: Any, url: str, span: range, version: str) -> Reply:
    headers = {**system.kwargs.get("headers", {}), "Range": _header(span)}
    headers |= {"If-Match": version} if is_etag(version) else {}
    session, options = await system.set_session(), {**system.kwargs, "headers": headers}
    async with session.get(system.encode_url(url), **options) as reply:
        reply.raise_for_status()
        info = {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}
        return await reply.read(), {**info, "size": size_in(reply.headers.get("Content-Range"))}


async def read_s3(system: Any, name: str, span: range, version: str) -> Reply:
    bucket, key, version_id = system.split_path(name)
    request = {"Bucket": bucket, "Key": key, "Range": _header(span), **system.req_kw}
    request |= {"VersionId": version_id} if version_id else {}
    request |= {"IfMatch": version} if is_etag(version) else {}
    reply = await system._call_s3("get_object", **request)  # fsspec's spelling of "async"
    try:
        return await reply["Body"].read(), {**reply, "size": size_in(reply.get("ContentRange"))}
    finally:
        reply["Body"].close()


async def read_azure(system: Any, name: str, span: range, version: str) -> Reply:
    from azure.core import MatchConditions

    container, blob, version_id = system.split_path(name)
    request = {"version_id": version_id, "max_concurrency": 1}
    if is_etag(version):
        request |= {"etag": version, "match_condition": MatchConditions.IfNotModified}
    client = system.service_client.get_blob_client(container, blob)
    reply = await client.download_blob(span.start, len(span), **request)
    return await reply.readall(), {"etag": reply.properties.etag}


def read_gcs(system: Any, name: str, span: range, generation: str) -> Reply:
    request = {"headers": {"Range": _header(span)}, "ifGenerationMatch": generation}
    return system.call("GET", system.url(name), **request)[1], {}


def _header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


READS = {
    **dict.fromkeys(["http", "https"], read_http),
    **dict.fromkeys(["s3", "s3a"], read_s3),
    **dict.fromkeys(["az", "abfs", "abfss"], read_azure),
}
