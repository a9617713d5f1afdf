import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;

/** Lets the test broker accept, as the user occfm, the mock endpoint's tokens and MSK's for a made-up key. */
public class TokenValidator implements AuthenticateCallbackHandler {
    private static final String JWT = ".*\"sub\": \"occfm\".*";
    private static final String MSK = "https://kafka\\.eu-west-1\\.amazonaws\\.com/\\?Action=kafka-cluster%3AConnect"
            + ".*Credential=dummy-access-key%2F.*X-Amz-Signature=.*";

    public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
        for (Callback callback : callbacks) {
            if (!(callback instanceof OAuthBearerValidatorCallback asked)) {
                throw new UnsupportedCallbackException(callback);
            }
            String[] parts = asked.tokenValue().split("\\.");
            String text = new String(Base64.getUrlDecoder().decode(parts[parts.length / 2]));
            long now = System.currentTimeMillis();
            if (text.matches(JWT) || text.matches(MSK)) {
                asked.token(new BasicOAuthBearerToken(asked.tokenValue(), Set.of(), now + 900_000, "occfm", now));
            } else {
                asked.error("invalid_token", null, null);
            }
        }
    }

    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}
}
