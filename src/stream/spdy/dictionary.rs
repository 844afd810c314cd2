//! The zlib dictionary for headers, from section 2.6.10.1 of the SPDY/3 draft.

/// The first part of the dictionary, in which each word is preceded by its length.
const WORDS: &str = "\
    options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,\
    accept-ranges,age,allow,authorization,cache-control,connection,content-base,content-encoding,\
    content-language,content-length,content-location,content-md5,content-range,content-type,date,\
    etag,expect,expires,from,host,if-match,if-modified-since,if-none-match,if-range,\
    if-unmodified-since,last-modified,location,max-forwards,pragma,proxy-authenticate,\
    proxy-authorization,range,referer,retry-after,server,te,trailer,transfer-encoding,upgrade,\
    user-agent,vary,via,warning,www-authenticate,method,get,status,200 OK,version,HTTP/1.1,url,\
    public,set-cookie,keep-alive,origin";
/// The rest of the dictionary.
const TEXT: &str = "\
    100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505203 \
    Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 \
    Unauthorized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 \
    Service UnavailableJan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, \
    Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,application/xml,\
    application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age=gzip,deflate,\
    sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0.";

/// Returns the whole dictionary.
pub fn bytes() -> Vec<u8> {
    let mut dictionary = Vec::new();
    for word in WORDS.split(',') {
        // The length takes four bytes.
        let length = (word.len() as u64).to_be_bytes();
        dictionary.extend(&length[4..]);
        dictionary.extend(word.bytes());
    }
    dictionary.extend(TEXT.bytes());
    dictionary
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_has_the_checksum_that_peers_ask_for() {
        let mut zlib = flate2::Compress::new(flate2::Compression::none(), true);
        assert_eq!(zlib.set_dictionary(&super::bytes()).unwrap(), 0xe3c6_a7c2);
    }
}
